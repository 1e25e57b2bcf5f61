"""Export of a trained policy as a standalone model directory."""
