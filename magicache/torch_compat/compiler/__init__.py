"""The half of `torch_compat` that imports Dynamo, AOTAutograd or Inductor. A direct hit uses none of it."""
