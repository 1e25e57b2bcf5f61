"""Experiment tracking in TensorBoard, Weights & Biases and MLflow, without personal text."""
