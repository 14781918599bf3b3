"""The two backends on ONNX Runtime.

They share one lowering and one way to run (`module.py`), and differ only in what they load and
save: one model (`file_module.py`), or a folder of training artifacts (`folder_module.py`).
"""
