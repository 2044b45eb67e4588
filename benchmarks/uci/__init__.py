"""The regression experiments of Teye et al. (2018), on eight UCI data sets."""
