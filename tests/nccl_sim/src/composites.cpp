// Dropout and SyncBatchNorm are written here with operators that have CPU kernels.
#include "composites.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Pair = std::tuple<Tensor, Tensor>;

// The CPU's version takes no generator, and would draw from the CPU's.
Pair dropout(const Tensor& input, double p, std::optional<bool> train) {
  double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input, at::kBool).bernoulli_(keep);
  return {input * mask * (keep ? 1 / keep : 0), mask};
}

// SyncBatchNorm's five. `rows` has a row for each channel; `spread` broadcasts over the input.

bool given(const Optional& tensor) { return tensor && tensor->defined(); }
Tensor rows(const Tensor& tensor) { return tensor.transpose(0, 1).flatten(1).to(at::kFloat); }

Tensor spread(const Tensor& per_channel, const Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return per_channel.reshape(shape);
}

Pair statistics(const Tensor& input, double eps) {
  Tensor mean = rows(input).mean(1);
  return {mean, ((rows(input) - mean.unsqueeze(1)).square().mean(1) + eps).rsqrt()};
}

Pair combine(const Tensor&, const Tensor& means, const Tensor& invstds,
             const Optional& running_mean, const Optional& running_variance, double momentum,
             double eps, const Tensor& counts) {
  Tensor total = counts.sum(), shares = (counts / total).unsqueeze(1);
  Tensor mean = (means * shares).sum(0);
  Tensor variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0);
  if (given(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (given(running_variance))
    running_variance->mul_(1 - momentum).add_(variance * total / (total - 1), momentum);
  return {mean, (variance + eps).rsqrt()};
}

Tensor normalise(const Tensor& input, const Optional& weight, const Optional& bias,
                 const Tensor& mean, const Tensor& invstd, double) {
  Tensor output =
      (input - spread(mean, input)) * spread(given(weight) ? invstd * *weight : invstd, input);
  return (given(bias) ? output + spread(*bias, input) : output).to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> gradient_sums(const Tensor& gradient,
                                                         const Tensor& input, const Tensor& mean,
                                                         const Tensor& invstd, const Optional&,
                                                         bool, bool, bool) {
  Tensor plain = rows(gradient).sum(1),
         centred = (rows(gradient) * (rows(input) - mean.unsqueeze(1))).sum(1);
  return {plain, centred, centred * invstd, plain.clone()};
}

Tensor input_gradient(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                      const Tensor& invstd, const Optional& weight, const Tensor& plain,
                      const Tensor& centred, const Tensor& counts) {
  Tensor total = counts.sum(), slope = spread(invstd.square() * centred / total, input);
  Tensor result = gradient - spread(plain / total, input) - (input - spread(mean, input)) * slope;
  return (result * spread(given(weight) ? invstd * *weight : invstd, input))
      .to(input.scalar_type());
}

}  // namespace

void add_composites(torch::Library& library) {
  library.impl("native_dropout", dropout);
  library.impl("batch_norm_stats", statistics);
  library.impl("batch_norm_gather_stats_with_counts", combine);
  library.impl("batch_norm_elemt", normalise);
  library.impl("batch_norm_backward_reduce", gradient_sums);
  library.impl("batch_norm_backward_elemt", input_gradient);
}
