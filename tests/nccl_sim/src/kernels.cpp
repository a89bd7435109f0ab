// Replaces torch's CUDA kernels with its CPU kernels, run on the same memory in stream order.
//
// A call first runs on zeros, which checks the arguments and gives the outputs' shapes without
// waiting for the stream. Only an operator whose shapes depend on the data waits, as on a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <shared_mutex>

#include "composites.h"
#include "stream.h"

namespace {

using at::Tensor;
using c10::IValue;
using Operator = c10::OperatorHandle;
using Values = std::vector<IValue>;
using Change = std::function<Tensor(const Tensor&)>;

auto& running = *new std::shared_mutex;  // Taken for good at exit, before torch is torn down.

IValue map(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map(item, change));
  return list;
}

Values map(Values values, const Change& change) {
  for (IValue& value : values) value = map(value, change);
  return values;
}

template <class T>
std::vector<Tensor> tensors(const T& values) {
  std::vector<Tensor> found;
  map(values, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

Tensor with_bits_of(const Tensor& source, Tensor tensor) {
  tensor._set_conj(source.is_conj());
  tensor._set_neg(source.is_neg());
  return tensor;
}

// A CPU tensor on a CUDA tensor's memory. Like a kernel's pointer, it keeps nothing alive.
Tensor alias(const Tensor& tensor) {
  if (!tensor.is_cuda())
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  return with_bits_of(
      tensor, at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype()));
}

Tensor stand_in(const Tensor& tensor, bool with_data) {
  if (!tensor.is_cuda()) return tensor;
  Tensor copy = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.dtype());
  if (size_t bytes = copy.storage().nbytes())
    with_data ? memcpy(copy.data_ptr(), tensor.data_ptr(), bytes)
              : memset(copy.data_ptr(), 0, bytes);
  return with_bits_of(tensor, copy);
}

bool is_generator(const c10::Argument& argument) { return argument.name() == "generator"; }
bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}
bool named(const Operator& op, const char* part) {
  return op.schema().name().find(part) != std::string::npos;
}

Values run_on_cpu(const Operator& op, Values stack, uint64_t seed) {
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isDevice()) stack[i] = c10::Device(c10::kCPU);
    if (is_generator(op.schema().arguments()[i])) stack[i] = at::detail::createCPUGenerator(seed);
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

// Advances the CUDA generator, so that seeding it and saving its state work.
uint64_t draw_seed(const Operator& op, Values& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_generator(op.schema().arguments()[i])) continue;
    IValue given = std::exchange(arguments[i], IValue());
    at::Generator generator =
        given.isGenerator() ? given.toGenerator() : at::cuda::detail::getDefaultCUDAGenerator();
    std::lock_guard lock(generator.mutex());
    generator.set_offset(generator.get_offset() + 4);
    return generator.current_seed() * 1000003 + generator.get_offset();
  }
  return 0;
}

c10::Device device_of(const Operator& op, const Values& arguments) {
  std::optional<c10::Device> device;
  for (const IValue& argument : arguments)
    if (argument.isDevice()) device = argument.toDevice();
  std::vector<Tensor> all = tensors(arguments);
  for (const Tensor& tensor : all)
    if (!device && tensor.is_cuda()) device = tensor.device();
  bool may_mix = named(op, "index") || named(op, "_foreach") || named(op, "ctc");
  for (const Tensor& tensor : all)
    TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (may_mix || tensor.dim() == 0)),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", tensor.device(), "!");
  return device.value_or(c10::kCUDA);
}

bool needs_data(const Operator& op, const Values& arguments) {
  if (op.schema().name() == "aten::index")
    return std::ranges::any_of(tensors(arguments[1]),
                               [](auto& index) { return index.scalar_type() == at::kBool; });
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

struct Trial {
  Values arguments, results;
};

Trial try_out(const Operator& op, const Values& arguments, uint64_t seed, sim::Stream& stream) {
  c10::InferenceMode plain;
  auto attempt = [&](bool with_data) {
    Values copies =
        map(arguments, [&](const Tensor& tensor) { return stand_in(tensor, with_data); });
    return Trial{copies, run_on_cpu(op, copies, seed)};
  };
  try {
    if (!needs_data(op, arguments)) return attempt(false);
  } catch (const std::exception&) {  // Perhaps only zeros are refused, as by an integer division.
  }
  C10_CUDA_CHECK(stream.synchronize());
  return attempt(true);
}

void resize_outputs(const Operator& op, const Values& arguments, const Trial& trial) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(op.schema().arguments()[i])) continue;
    std::vector<Tensor> real = tensors(arguments[i]), tried = tensors(trial.arguments[i]);
    for (size_t j = 0; j < real.size(); ++j)
      if (real[j].sizes() != tried[j].sizes()) real[j].resize_(tried[j].sizes());
  }
}

Values make_results(const Operator& op, const Values& arguments, const Trial& trial,
                    c10::Device device) {
  std::vector<Tensor> real = tensors(arguments), tried = tensors(trial.arguments);
  Values results;
  for (size_t i = 0; i < trial.results.size(); ++i)
    results.push_back(map(trial.results[i], [&](const Tensor& result) -> Tensor {
      for (size_t j = 0; is_written(op.schema().returns()[i]) && j < real.size(); ++j)
        if (result.is_same(tried[j])) return real[j];
      TORCH_CHECK(result.layout() == at::kStrided, "nccl_sim has only dense tensors");
      Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      return at::detail::empty_strided_cuda(dense.sizes(), dense.strides(), dense.scalar_type(),
                                            device);
    }));
  return results;
}

void compute(const Operator& op, const Values& inputs, const Values& outputs, uint64_t seed) {
  std::shared_lock lock(running);
  c10::InferenceMode plain;
  try {
    Values results = run_on_cpu(op, inputs, seed);
    for (size_t i = 0; i < results.size(); ++i) {
      if (is_written(op.schema().returns()[i])) continue;
      std::vector<Tensor> to = tensors(outputs[i]), from = tensors(results[i]);
      for (size_t j = 0; j < to.size(); ++j) to[j].copy_(from.at(j));
    }
  } catch (const c10::Error& error) {  // The trial passed, so the data is at fault.
    fprintf(stderr, "%s: Assertion `%s` failed.\n", op.schema().name().c_str(),
            error.what_without_backtrace());
    sim::fault = cudaErrorAssert;
  }
}

void kernel(const Operator& op, torch::jit::Stack* stack) {
  Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  if (op.schema().name() == "aten::copy_") {
    Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
    if (to.device() != from.device())
      return stack->push_back(at::native::copy_(to, from, arguments[2].toBool()));
  }
  c10::cuda::CUDAGuard guard(device_of(op, arguments));
  sim::Stream& stream = sim::Stream::of(c10::cuda::getCurrentCUDAStream());
  uint64_t seed = draw_seed(op, arguments);
  Trial trial = try_out(op, arguments, seed, stream);
  resize_outputs(op, arguments, trial);
  Values results = make_results(op, arguments, trial, guard.current_device());
  stack->insert(stack->end(), results.begin(), results.end());

  c10::InferenceMode plain;
  stream.launch([op, seed, inputs = map(arguments, alias), outputs = map(results, alias)] {
    compute(op, inputs, outputs, seed);
  });
  C10_CUDA_CHECK(sim::fault.load());
}

// Allocation, views and `item()` launch no kernel, so torch's own code runs.
bool computes(const Operator& op) {
  static const std::set<std::string> others = {"aten::empty",
                                               "aten::empty_strided",
                                               "aten::resize_",
                                               "aten::set_",
                                               "aten::is_set_to",
                                               "aten::is_pinned",
                                               "aten::_pin_memory",
                                               "aten::record_stream",
                                               "aten::_local_scalar_dense",
                                               "aten::_efficientzerotensor",
                                               "aten::_fused_sdp_choice"};
  const std::string& name = op.schema().name();
  if (name == "aten::copy_" || name == "aten::convolution" || name == "aten::convolution_backward")
    return op.schema().overload_name().empty();
  auto is_view = [](auto& result) { return result.alias_info() && !is_written(result); };
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) && !others.contains(name) &&
         !op.hasTag(at::Tag::inplace_view) && std::ranges::none_of(op.schema().returns(), is_view);
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

struct Installation {
  const pid_t owner = getpid();

  Installation() {
    Quiet quiet;
    c10::WarningUtils::WarningHandlerGuard guard(&quiet);
    auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA,
                                        __FILE__, __LINE__);
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames())
      if (auto op = c10::Dispatcher::singleton().findSchema(name); op && computes(*op))
        library.impl(c10::toString(name).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<kernel>());
    add_composites(library);

    at::Context& context = at::globalContext();
    context.setUserEnabledCuDNN(false);
    context.setSDPUseFlash(false);
    context.setSDPUseMemEfficient(false);
    context.setSDPUseCuDNN(false);
  }

  // A GPU would long have finished what this slow one has queued, so it gets a moment.
  ~Installation() {
    if (getpid() != owner) return;
    auto idle = [](sim::Stream* stream) { return stream->mark().reached(); };
    for (int i = 0; i < 50 && !std::ranges::all_of(sim::Stream::all(), idle); ++i) usleep(10'000);
    running.lock();
  }
} installation;

}  // namespace
