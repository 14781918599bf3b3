"""Convolution and its two gradients as matrix products. Tensors are laid out as PyTorch's are.

Each form is a module with `forward`, `input_gradient` and `weight_gradient`, of one signature.

    direct        any convolution, from its windows
    few_channels  a first layer, from windows that are gathered a batch at a time
    winograd      3 x 3, in fewer multiplications
    planar        depthwise and pointwise on small images, with no windows

`gradients` has the two gradients as operations, which stand until a pass has chosen the form.
"""
