"""Handle a miss: let torch compile as usual, watch it, and write down the result. May import Dynamo and Inductor."""
