# make train-c ONNXRUNTIME=FOLDER    an ONNX Runtime release, with include/ and lib/
# make train-cpp EXECUTORCH=FOLDER   the `executorch` package of its wheel, from 1.6.0

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CFLAGS ?= -O2 -Wall -Wextra
CXXFLAGS ?= -O2 -Wall

train-c: $(HERE)train.c
	$(CC) $(CFLAGS) -I$(ONNXRUNTIME)/include -I$(ONNXRUNTIME)/include/onnxruntime/core/session \
	  -I$(ONNXRUNTIME)/include/onnxruntime $< -o $@ \
	  -L$(ONNXRUNTIME)/lib -Wl,-rpath,$(abspath $(ONNXRUNTIME))/lib -lonnxruntime

# The kernels and the delegate register themselves, so the linker must keep them though none is called.
train-cpp: $(HERE)train.cpp
	$(CXX) $(CXXFLAGS) -std=c++20 -DC10_USING_CUSTOM_GENERATED_MACROS -isystem $(EXECUTORCH)/include \
	  -isystem $(EXECUTORCH)/include/executorch/runtime/core/portable_type/c10 $< -o $@ \
	  -L$(EXECUTORCH)/lib -Wl,-rpath,$(abspath $(EXECUTORCH))/lib -Wl,--no-as-needed \
	  -lexecutorch -lexecutorch_kernels_optimized -lexecutorch_backend_xnnpack
