"""A miss: ordinary JIT compilation, observed. Everything here may import Dynamo and Inductor."""
