"""A whole graph of MindSpore's: reading its MindIR, and cutting it into descriptions and a plan of calls."""
