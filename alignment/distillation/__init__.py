"""The stages of `train-judge`, which distils a teacher judge into a small student."""
