"""One module for each family of defence. `evaluation.defence.KINDS` names them."""
