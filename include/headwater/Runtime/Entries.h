// What the compiler and the runtime agree to find in a program.

#ifndef HEADWATER_RUNTIME_ENTRIES_H
#define HEADWATER_RUNTIME_ENTRIES_H

#include <cstdint>
#include <string_view>
#include <vector>

namespace headwater {

/// The bytes of a Program.fbs buffer.
using ProgramBytes = std::vector<uint8_t>;

/// Appends a checksum, by which `Session::create` notices damage anywhere in a
/// stored program, its machine code included.
void appendChecksum(ProgramBytes &program);

/// The entry that evaluates a graph once. Its inputs and outputs are the
/// model's.
inline constexpr std::string_view kRunEntry = "run";

/// The entry that recomputes the working copies of the weights.
inline constexpr std::string_view kRefreshEntry = "refresh";

/// The entry that trains on one batch, and the float32 scalars that it takes
/// and returns beside the model's inputs. If the loss or the gradient's norm is
/// not finite, it leaves all state as it was.
inline constexpr std::string_view kStepEntry = "step";
inline constexpr std::string_view kLearningRateInput = "headwater.lr";
inline constexpr std::string_view kLossOutput = "loss";
inline constexpr std::string_view kGradNormOutput = "grad_norm";
/// Only in float16: the factor on this step's backward pass. If the gradient
/// overflows, the step is skipped and the factor is halved.
inline constexpr std::string_view kLossScaleOutput = "loss_scale";

/// The optimizer's state. Moments are named after their weights.
inline constexpr std::string_view kMeanSuffix = ".exp_avg";
inline constexpr std::string_view kVarianceSuffix = ".exp_avg_sq";
inline constexpr std::string_view kMomentumSuffix = ".momentum_buffer";
inline constexpr std::string_view kCorrections[] = {"adam.correction1",
                                                    "adam.correction2"};
/// The factor on a float16 backward pass. Zero stands for the first value.
inline constexpr std::string_view kLossScale = "loss.scale";
/// The steps since that last changed.
inline constexpr std::string_view kLossScaleStreak = "loss.scale.streak";

/// With gradient accumulation, "count" runs on each micro-batch, then "step" on
/// each, and then "update", which takes the rate and returns the scalars.
inline constexpr std::string_view kCountEntry = "count";
inline constexpr std::string_view kUpdateEntry = "update";

/// The states in which those entries add up gradients, the loss and its counts.
/// They are zero between steps.
inline constexpr std::string_view kSumSuffix = ".sum";
inline constexpr std::string_view kGradientSumSuffix = "_grad.sum";
inline constexpr std::string_view kCountPrefix = "loss.count";

/// In a program for several ranks, "step" and "count" take this float32 scalar.
/// It is 1, or 0 for a batch that stands in where a rank has run out of rows.
/// The runtime binds the two symbols.
inline constexpr std::string_view kShareInput = "headwater.share";
inline constexpr std::string_view kRankSymbol = "headwater.rank";
inline constexpr std::string_view kRanksSymbol = "headwater.ranks";

/// Shards begin at multiples of this many elements.
inline constexpr int64_t kShardUnit = 16;

/// The entry that computes the loss of one batch with dropout off and with
/// running statistics, and changes no state. It takes the model's inputs.
/// Beside the loss it returns the batch's weight in a mean over batches: the
/// count of its labels, or else of its rows.
inline constexpr std::string_view kEvaluateEntry = "evaluate";
inline constexpr std::string_view kLossWeightOutput = "loss_weight";
/// Float32 vectors, which older programs lack. The loss is the sum of its
/// parts. The first is a plain sum over the rows, and each other is a mean over
/// its count, or the undivided sum if that is 0.
inline constexpr std::string_view kLossPartsOutput = "loss_parts";
inline constexpr std::string_view kLossCountsOutput = "loss_counts";
/// Where a count is clamped or the like, those means do not add up. "evaluate"
/// then also returns this float32 vector. "total" takes its sum over the
/// batches, with the inputs of any one of them, and returns their loss.
inline constexpr std::string_view kLossSums = "headwater.loss_sums";
inline constexpr std::string_view kTotalEntry = "total";

/// The states of a low-rank adapter are named after its matrix W, and stand for
/// W + W.lora_scale * W.lora_left . W.lora_right.
inline constexpr std::string_view kLeftSuffix = ".lora_left";
inline constexpr std::string_view kRightSuffix = ".lora_right";
inline constexpr std::string_view kScaleSuffix = ".lora_scale";

/// With parameter groups, the update takes no rate. For group i it takes a
/// float32 vector of settings, under this name followed by i.
inline constexpr std::string_view kGroupInput = "headwater.group";
enum class GroupSetting : uint8_t {
  LearningRate,
  WeightDecay,
  /// SGD's momentum.
  Beta1,
  Beta2,
  Epsilon,
  /// 1 - beta, which would lose digits if it were computed in float32.
  Rest1,
  Rest2,
  /// 1 - beta^t, at step t.
  Correction1,
  Correction2,
  Count,
};

/// For a caller that has an autograd of its own. "forward" takes and returns
/// what "run" does. "backward" takes `<output>_grad` for each chosen output,
/// and returns `<name>_grad` for each chosen input or weight that they depend
/// on. Its other inputs are results of "forward"; those that exist only for it
/// have names with this prefix.
inline constexpr std::string_view kForwardEntry = "forward";
inline constexpr std::string_view kBackwardEntry = "backward";
inline constexpr std::string_view kSavedPrefix = "headwater.saved.";

} // namespace headwater

#endif // HEADWATER_RUNTIME_ENTRIES_H
