# Used by `run`, which sets OUT (the build folder) and SITE (the folder that holds torch).

# The CUDA runtime's wheel lacks the crt/ headers; triton, which torch requires, has them.
INCLUDES = $(addprefix -isystem ,$(wildcard $(SITE)/nvidia/*/include) \
	$(SITE)/triton/backends/nvidia/include $(SITE)/torch/include)
CXXFLAGS = -std=c++20 -fPIC -Wall -Wno-deprecated-declarations $(INCLUDES)
MOCKS = $(patsubst %,$(OUT)/%.o,collectives comm devices graphs group launches memory mesh \
	stream stream_api)

# Keeps nccl.h from including CUDA's small float types, whose headers the wheels lack in part.
$(MOCKS): CXXFLAGS += -O1 -D__CUDA_FP16_H__ -D__CUDA_BF16_H__ -D__CUDA_FP8_H__

all: $(OUT)/libkernels.so $(OUT)/libnvidia-ml.so.1

$(OUT)/libkernels.so: $(OUT)/kernels.o $(OUT)/composites.o | $(OUT)/libcuda.so.1
	$(CXX) -shared -o $@ $^ -L$(SITE)/torch/lib -ltorch_cuda -ltorch_cpu -lc10_cuda -lc10

# One library stands in for the driver, the runtime, NVML and NCCL.
$(OUT)/libcuda.so.1: $(MOCKS)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1 -o $@ $^ -ldl

$(OUT)/libnvidia-ml.so.1: | $(OUT)/libcuda.so.1
	ln -sf libcuda.so.1 $@

$(OUT)/%.o: src/%.cpp
	echo "nccl_sim: compiling $<"
	$(CXX) $(CXXFLAGS) -MMD -c -o $@ $<

-include $(wildcard $(OUT)/*.d)
