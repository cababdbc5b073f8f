"""The oversmoothing loss and rate of Kulikov, Eremeev and Cho (2021), for any PyTorch model."""
