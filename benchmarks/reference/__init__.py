"""The models that gradients, speed and memory are measured on."""
