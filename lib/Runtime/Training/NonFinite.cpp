#include "NonFinite.h"

#include "headwater/Runtime/IO/Convert.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

using namespace headwater;

/// Whether `tensor` looks like labels that are all to be ignored. Each row's
/// first is not examined, since a causal loss shifts it out.
static bool holdsOnlyIgnoredLabels(const Tensor &tensor) {
  if (tensor.getDType() != DType::I64 && tensor.getDType() != DType::I32)
    return false;
  Tensor wide = *convertTensor(tensor, DType::I64, "");
  std::span<int64_t> labels = wide.getElements<int64_t>();
  int64_t length = tensor.getShape().size() > 1 ? tensor.getShape().back() : 1;
  for (int64_t i = 0; i < std::ssize(labels); ++i)
    if (labels[i] >= 0 && (length == 1 || i % length != 0))
      return false;
  return !labels.empty();
}

bool headwater::hasOnlyIgnoredLabels(const NamedTensors &batch) {
  return std::ranges::any_of(batch, [](const auto &entry) {
    return holdsOnlyIgnoredLabels(entry.second);
  });
}

/// A mean over no label is 0 / 0. Its gradient is zero if ignored rows are left
/// out before the division, and else NaN, as after an overflow; then only the
/// batch can tell the two apart.
bool headwater::lacksLabels(const StepRecord &record,
                            const NamedTensors &batch) {
  return std::isnan(record.loss) &&
         (record.gradNorm == 0 || hasOnlyIgnoredLabels(batch));
}

static bool holdsNonFinite(const Tensor &tensor) {
  absl::StatusOr<Tensor> wide = convertTensor(tensor, DType::F64, "");
  return wide.ok() &&
         !std::ranges::all_of(wide->getElements<double>(), [](double value) {
           return std::isfinite(value);
         });
}

std::optional<std::string>
headwater::findNonFiniteInput(const NamedTensors &batch) {
  for (const auto &[name, tensor] : batch)
    if (holdsNonFinite(tensor))
      return name;
  return std::nullopt;
}

std::string headwater::describeNonFinite(const StepRecord &record) {
  bool badLoss = !std::isfinite(record.loss);
  return fmt::format(
      "step {}: the {} is not finite ({}), so training has stopped",
      record.step, badLoss ? "loss" : "gradient's norm",
      std::isnan(badLoss ? record.loss : record.gradNorm) ? "NaN" : "inf");
}

std::string_view headwater::getNonFiniteAdvice(const StepRecord &record) {
  if (record.step == 1)
    return "no weight had changed yet, so look at the model and the data; in "
           "half precision, also try --precision fp32";
  return "the run has diverged; lower --lr, add --warmup-steps, or clip harder "
         "with --clip-norm";
}
