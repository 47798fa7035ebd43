"""One file for each family of language model. The registry imports every file in this folder."""
