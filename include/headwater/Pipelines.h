// The stages, and the orders in which the commands run them.

#ifndef HEADWATER_PIPELINES_H
#define HEADWATER_PIPELINES_H

#include "headwater/Runtime/DeviceInfo.h"
#include "headwater/Runtime/Tensor.h"

#include <optional>
#include <string>
#include <vector>

namespace mlir {
class OpPassManager;
} // namespace mlir

namespace headwater {

enum class Precision : uint8_t { Fp32, Tf32, Bf16, Fp16 };

/// What the result may take a batch's masks to be, under `graph.assume`. Each
/// variant serves the batches that those before it leave.
enum class Assumptions : uint8_t { Usual, LeftPadding, AnyMask, None };

/// Most fields are the flag of the same name.
struct PipelineOptions {
  std::string of;
  std::vector<std::string> wrt, freeze;
  std::string loss;
  int64_t classAxis = -1;
  bool lossOnly = false;
  /// The outputs that `lossOnly` spares.
  std::vector<std::string> keep;
  /// The outputs whose gradients the caller supplies.
  std::vector<std::string> backwardOf;

  /// Zero for no adapters.
  int64_t loraRank = 0;
  double loraAlpha = 0;
  std::vector<std::string> loraTargets;
  uint64_t seed = 0;

  /// Whether a step is made of several micro-batches.
  bool accumulate = false;
  /// With a stage, the step is for any number of ranks. `ranks` is only what
  /// estimates of memory assume.
  std::optional<int> zeroStage;
  int64_t ranks = 1;
  int64_t bucketBytes = 32 << 20;
  /// Whether the losses of micro-batches and ranks are weighed by their counts.
  bool weighBatches = true;

  /// Empty for no update.
  std::string optimizer;
  /// Whether a weight is updated even if its gradient is known to be zero.
  bool updateAll = false;
  /// For an exported update. The runtime's step takes the rate as an input.
  double lr = 5e-5;
  double weightDecay = 0;
  bool decayVectors = true;
  double clipNorm = 1;
  std::vector<std::string> groups;

  /// Fp32 keeps the types of the file.
  Precision precision = Precision::Fp32;
  /// The nodes that half precision spares.
  std::vector<std::string> float32Nodes;
  /// Where the result will run. Without one, it is to be exported.
  std::optional<DeviceInfo> device;
  /// In bytes; zero for none. The step is to fit it on the batch `example`.
  int64_t memoryBudget = 0;
  const NamedTensors *example = nullptr;
  bool deterministic = false;
  Assumptions assumptions = Assumptions::Usual;
  bool remarks = false;
  /// Whether those cover each refusal to fuse, of which a model has hundreds.
  bool fusionRemarks = true;
  /// Whether to warn of each output that keeps work from being removed.
  bool nameBlockers = false;
  std::vector<std::string> disabledPasses;
};

/// The same inputs and outputs with less work, for export or for a device.
void buildInferencePipeline(mlir::OpPassManager &manager,
                            const PipelineOptions &options);

/// The gradients and perhaps the update, for export or for a device.
void buildTrainingPipeline(mlir::OpPassManager &manager,
                           const PipelineOptions &options);

/// The loss alone, for a device. Entries.h says what it returns.
void buildEvaluationPipeline(mlir::OpPassManager &manager,
                             const PipelineOptions &options);

/// The start of the training pipeline, up to unscaled gradients.
void buildGradientPipeline(mlir::OpPassManager &manager,
                           const PipelineOptions &options);

/// The end of each pipeline for a device, from Graph ops to planned launches.
void buildLoweringPipeline(mlir::OpPassManager &manager,
                           const PipelineOptions &options);

/// The forward pass with its loss, for export.
void buildLossPipeline(mlir::OpPassManager &manager,
                       const PipelineOptions &options);

/// A forward and a backward function for a device, as Entries.h describes.
void buildAutogradPipeline(mlir::OpPassManager &manager,
                           const PipelineOptions &options);

/// The output that `--seed-outputs` adds.
inline constexpr const char *kObjectiveOutput = "headwater.objective";

/// The passes that `disabledPasses` may name: those that the result is right
/// without.
std::vector<std::string> getOptionalPasses();

/// Gives each stage a name in headwater-opt, such as --upstream-stage.
void registerStages();

} // namespace headwater

#endif // HEADWATER_PIPELINES_H
