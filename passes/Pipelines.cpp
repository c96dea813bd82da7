#include "headwater/Pipelines.h"

#include "Recompute/Budget.h"
#include "headwater/Driver/Adapters.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"
#include "llvm/Support/FormatVariadic.h"

namespace headwater {
#define GEN_PASS_DECL
#include "Fuse/Passes.h.inc"
#define GEN_PASS_DECL
#include "Gradients/Passes.h.inc"
#define GEN_PASS_DECL
#include "Loss/Passes.h.inc"
#define GEN_PASS_DECL
#include "Optimizer/Passes.h.inc"
#define GEN_PASS_DECL
#include "Precision/Passes.h.inc"
#define GEN_PASS_DECL
#include "Recognize/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;

namespace {
/// Adds stages to a pass manager.
class Stages {
public:
  Stages(OpPassManager &manager, const PipelineOptions &options)
      : manager(manager), options(options) {}

  void simplify();
  void recognize();
  void loss();
  void upstream();
  void precision();
  void layout();
  void gradients() {
    differentiate(options.device && options.precision == Precision::Fp16);
  }
  void seededGradients();
  void optimizer();
  void libraries();
  void fuse();
  void schedule();

  /// The parts of `upstream`.
  void upstreamSlices();
  void specializeMasks();
  void selectRows(StringRef pass);
  /// The stages of training that come before the gradients.
  void forward();
  void differentiate(bool scaleLoss);
  /// The part of fitting a memory budget that comes before the libraries.
  void chunkLoss();
  /// The last three stages, if there is a device.
  void lower();

  /// Adds the pass `name`, unless it is turned off.
  void add(StringRef name, const Twine &passOptions = "");

private:
  /// Leaves only the attention that a library will take.
  void settleAttention();
  void reduceGradients(StringRef more = "");

  /// Adds a pass that needs cleaning up after.
  void rewrite(StringRef name, const Twine &passOptions = "") {
    if (isDisabled(name))
      return;
    add(name, passOptions);
    add("simplify");
  }

  bool isDisabled(StringRef name) const {
    return llvm::is_contained(options.disabledPasses, name);
  }
  bool isHalf() const {
    return options.precision == Precision::Bf16 ||
           options.precision == Precision::Fp16;
  }
  bool isGpu() const {
    return options.device && options.device->target != Target::Cpu;
  }
  /// Whether attention in float32 will stay so, which no library takes.
  bool keepsFloat32() const { return !isHalf() || isDisabled("mix-precision"); }
  /// 90 for sm_90. An emulated GPU counts as that.
  unsigned getCapability() const {
    for (StringRef arch : options.device->features)
      if (unsigned version = 0;
          arch.consume_front("sm_") && !arch.consumeInteger(10, version))
        return version;
    return kHopper;
  }
  bool isBeforeHopper() const { return getCapability() < kHopper; }
  static constexpr unsigned kHopper = 90;
  std::string getLossName() const {
    return options.loss.empty() ? options.of : "loss";
  }
  std::string getReports() const {
    return llvm::formatv("remarks={0} name-blockers={1}", options.remarks,
                         options.nameBlockers);
  }

  OpPassManager &manager;
  const PipelineOptions &options;
};
} // namespace

void Stages::add(StringRef name, const Twine &passOptions) {
  if (isDisabled(name))
    return;
  std::string text = (name + "{" + passOptions + "}").str();
  if (failed(parsePassPipeline(text, manager)))
    llvm::reportFatalInternalError("malformed pipeline: " + Twine(text));
}

std::vector<std::string> headwater::getOptionalPasses() {
  return {"simplify",
          "recognize-norms",
          "recognize-gelu",
          "recognize-cross-entropy",
          "recognize-attention",
          "upstream-slices",
          "skip-ignored-labels",
          "specialize-masks",
          "pack-tokens",
          "mix-precision",
          "channels-last",
          "multiply-patches",
          "unroll-taps",
          "pad-convolutions",
          "fold-norms",
          "merge-products",
          "pad-products",
          "keep-working-copies",
          "chunk-loss",
          "compact-gradients",
          "fuse",
          "schedule",
          "recompute"};
}

//===----------------------------------------------------------------------===//
// Stages
//===----------------------------------------------------------------------===//

void Stages::simplify() {
  add("inline-nodes");
  add("simplify");
}

void Stages::recognize() {
  for (StringRef pass :
       {"recognize-norms", "recognize-gelu", "recognize-cross-entropy"})
    add(pass);
  add("recognize-attention",
      llvm::formatv("in-float16={0}", options.precision == Precision::Fp16));
  // No library takes attention in float32.
  if (!keepsFloat32() && !options.float32Nodes.empty())
    manager.addPass(createDecomposePass(
        {.ops = "attention", .nodes = llvm::to_vector(options.float32Nodes)}));
  add("simplify");
}

void Stages::loss() {
  bool trains = options.device.has_value();
  manager.addPass(
      createSelectLossPass({.of = options.of,
                            .loss = options.loss,
                            .classAxis = options.classAxis,
                            .lossOnly = options.lossOnly || trains,
                            .keep = {options.keep.begin(), options.keep.end()},
                            .scalar = trains}));
  add("simplify");
  if (options.loraRank)
    manager.addPass(createAddAdaptersPass(
        {.rank = options.loraRank,
         .alpha = options.loraAlpha,
         .targets = {options.loraTargets.begin(), options.loraTargets.end()},
         .seed = options.seed}));
  bool hasRanks = options.zeroStage.has_value();
  if (options.accumulate || hasRanks)
    add("share-counts",
        llvm::formatv("batches={0} ranks={1} weigh={2}", options.accumulate,
                      hasRanks, options.weighBatches));
  if (options.loraRank || options.accumulate || hasRanks)
    add("simplify");
  if (hasRanks)
    add("order-weights");
}

void Stages::upstreamSlices() { rewrite("upstream-slices", getReports()); }

void Stages::specializeMasks() {
  if (isGpu() && options.assumptions != Assumptions::None)
    rewrite("specialize-masks",
            llvm::formatv("left-padding={0} as-bias={1} only-half={2}",
                          options.assumptions == Assumptions::LeftPadding,
                          options.assumptions == Assumptions::AnyMask,
                          keepsFloat32()));
}

void Stages::selectRows(StringRef pass) {
  rewrite(pass, llvm::formatv("{0} bucket={1}", getReports(),
                              options.device.has_value()));
}

void Stages::upstream() {
  upstreamSlices();
  selectRows("skip-ignored-labels");
  specializeMasks();
  selectRows("pack-tokens");
}

void Stages::settleAttention() {
  if (!isGpu())
    return add("decompose", "ops=attention");
  add("decompose",
      llvm::formatv(
          "ops=general-attention max-head-size={0} only-half={1} tiled={2}",
          isBeforeHopper() ? 128 : 256, keepsFloat32(),
          getCapability() == kHopper && !options.deterministic));
}

void Stages::layout() {
  rewrite("channels-last");
  add("multiply-patches");
  if (isGpu()) {
    add("unroll-taps");
    add("pad-convolutions");
  }
  add("fold-norms");
  add("simplify");
}

void Stages::precision() {
  settleAttention();
  add("simplify");
  if (!keepsFloat32()) {
    manager.addPass(createMixPrecisionPass(
        {.type = options.precision == Precision::Bf16 ? "bf16" : "f16",
         .except = llvm::to_vector(options.float32Nodes)}));
    add("simplify");
  }
  if (options.device)
    layout();
  if (isGpu() && isHalf()) {
    rewrite("merge-products");
    rewrite("pad-products");
  }
}

void Stages::differentiate(bool scaleLoss) {
  SmallVector<std::string> wrt(options.wrt.begin(), options.wrt.end());
  if (options.loraRank && !wrt.empty())
    wrt.append(
        {"*" + std::string(kLeftSuffix), "*" + std::string(kRightSuffix)});
  manager.addPass(createBuildGradientsPass(
      {.of = getLossName(),
       .wrt = wrt,
       .freeze = {options.freeze.begin(), options.freeze.end()},
       .scaleLoss = scaleLoss,
       .updateAll = options.updateAll}));
  add("simplify");
}

void Stages::seededGradients() {
  manager.addPass(createSeedOutputsPass(
      {.of = {options.backwardOf.begin(), options.backwardOf.end()}}));
  manager.addPass(createBuildGradientsPass(
      {.of = kObjectiveOutput,
       .wrt = {options.wrt.begin(), options.wrt.end()},
       .freeze = {options.freeze.begin(), options.freeze.end()}}));
  add("simplify");
}

void Stages::reduceGradients(StringRef more) {
  add("reduce-gradients",
      llvm::formatv("zero-stage={0} bucket-bytes={1} ranks={2} {3}",
                    *options.zeroStage, options.bucketBytes, options.ranks,
                    more));
}

void Stages::optimizer() {
  if (options.optimizer.empty())
    return;
  if (options.accumulate && options.zeroStage == 2)
    reduceGradients("only-shards");
  if (options.accumulate)
    add("accumulate-gradients");
  if (options.zeroStage)
    reduceGradients();
  manager.addPass(createAddOptimizerPass(
      {.optimizer = options.optimizer,
       .lr = options.device ? -1 : options.lr,
       .weightDecay = options.weightDecay,
       .decayVectors = options.decayVectors,
       .clipNorm = options.clipNorm,
       .of = getLossName(),
       .groups = {options.groups.begin(), options.groups.end()}}));
  if (options.device)
    add("keep-working-copies");
  add("simplify");
}

void Stages::chunkLoss() {
  if (!options.memoryBudget)
    return;
  manager.addPass(recompute::createMeasureExamplePass(*options.example));
  rewrite("chunk-loss", llvm::formatv("budget={0}", options.memoryBudget));
}

void Stages::libraries() {
  std::string libraries =
      llvm::formatv("gpu={0} allow-tf32={1}", isGpu() || !options.device,
                    options.precision == Precision::Tf32);
  add("call-convolutions", libraries);
  // A gelu that is a kernel's result is cheap to compute again.
  if (isGpu() && !isBeforeHopper() && !options.memoryBudget)
    add("call-libraries", llvm::formatv("only-with-gelu=true hopper={0}",
                                        getCapability() == kHopper));
  add("decompose", "ops=all-but-attention");
  add("simplify");
  add("call-libraries", libraries);
}

void Stages::fuse() {
  if (options.deterministic)
    add("make-deterministic", llvm::formatv("gpu={0}", isGpu()));
  // A device needs kernels, even if nothing is to be fused.
  manager.addPass(
      createFusePass({.gpu = isGpu() || !options.device,
                      .remarks = options.remarks && options.fusionRemarks,
                      .separate = isDisabled("fuse")}));
}

void Stages::schedule() {
  add("schedule");
  if (options.memoryBudget)
    add("recompute",
        llvm::formatv("budget={0} gpu={1} must-fit={2}", options.memoryBudget,
                      options.device->target == Target::Cuda,
                      options.assumptions == Assumptions::Usual));
  add("plan-memory");
}

void Stages::forward() {
  simplify();
  recognize();
  loss();
  upstream();
  precision();
}

void Stages::lower() {
  if (!options.device)
    return;
  libraries();
  fuse();
  schedule();
}

//===----------------------------------------------------------------------===//
// Pipelines
//===----------------------------------------------------------------------===//

void headwater::buildInferencePipeline(OpPassManager &manager,
                                       const PipelineOptions &options) {
  Stages stages(manager, options);
  // Export writes a node that was kept whole just as it came.
  if (options.device)
    stages.add("inline-nodes");
  stages.add("simplify");
  stages.recognize();
  stages.upstreamSlices();
  stages.specializeMasks();
  if (options.assumptions == Assumptions::LeftPadding)
    stages.selectRows("pack-tokens");
  stages.precision();
  stages.lower();
}

void headwater::buildLossPipeline(OpPassManager &manager,
                                  const PipelineOptions &options) {
  Stages stages(manager, options);
  if (options.loraRank)
    stages.add("inline-nodes");
  stages.add("simplify");
  stages.recognize();
  stages.loss();
  stages.upstreamSlices();
  stages.precision();
}

void headwater::buildTrainingPipeline(OpPassManager &manager,
                                      const PipelineOptions &options) {
  Stages stages(manager, options);
  stages.forward();
  stages.gradients();
  stages.optimizer();
  stages.chunkLoss();
  if (options.device)
    stages.add("compact-gradients");
  stages.lower();
}

void headwater::buildEvaluationPipeline(OpPassManager &manager,
                                        const PipelineOptions &options) {
  Stages stages(manager, options);
  stages.simplify();
  stages.recognize();
  stages.loss();
  stages.add("weigh-loss");
  stages.add("simplify");
  stages.upstream();
  stages.precision();
  // How much of a budget the step's states take is not known here. But chunks
  // cost an evaluation next to nothing, and it has nothing to recompute.
  PipelineOptions tight = options, ample = options;
  tight.memoryBudget = options.memoryBudget ? 1 : 0;
  ample.memoryBudget = 0;
  Stages(manager, tight).chunkLoss();
  Stages(manager, ample).lower();
}

void headwater::buildGradientPipeline(OpPassManager &manager,
                                      const PipelineOptions &options) {
  Stages stages(manager, options);
  stages.forward();
  stages.differentiate(/*scaleLoss=*/false);
}

void headwater::buildLoweringPipeline(OpPassManager &manager,
                                      const PipelineOptions &options) {
  Stages(manager, options).lower();
}

void headwater::buildAutogradPipeline(OpPassManager &manager,
                                      const PipelineOptions &options) {
  Stages stages(manager, options);
  stages.simplify();
  stages.recognize();
  stages.upstream();
  stages.precision();
  stages.seededGradients();
  stages.libraries();
  stages.add("split-backward");
  stages.fuse();
  stages.schedule();
}

//===----------------------------------------------------------------------===//
// Stages by name
//===----------------------------------------------------------------------===//

namespace {
/// PipelineOptions, as headwater-opt spells them. Every stage takes them all.
struct StageOptions : PassPipelineOptions<StageOptions> {
  PipelineOptions get() const {
    PipelineOptions options = {.of = of,
                               .wrt = {wrt.begin(), wrt.end()},
                               .freeze = {freeze.begin(), freeze.end()},
                               .loss = loss,
                               .lossOnly = lossOnly,
                               .optimizer = optimizer,
                               .precision = precision,
                               .remarks = remarks};
    if (device.hasValue())
      options.device = DeviceInfo{device};
    if (zeroStage.hasValue())
      options.zeroStage = zeroStage;
    return options;
  }

  Option<std::string> of{*this, "of"}, loss{*this, "loss"};
  ListOption<std::string> wrt{*this, "wrt"}, freeze{*this, "freeze"};
  Option<bool> lossOnly{*this, "loss-only"}, remarks{*this, "remarks"};
  Option<int> zeroStage{*this, "zero-stage"};
  Option<std::string> optimizer{*this, "optimizer", llvm::cl::init("adamw")};
  Option<Precision> precision{
      *this, "precision", llvm::cl::init(Precision::Fp32),
      llvm::cl::values(clEnumValN(Precision::Fp32, "fp32", "the file's types"),
                       clEnumValN(Precision::Tf32, "tf32", "TensorFloat-32"),
                       clEnumValN(Precision::Bf16, "bf16", "mixed bfloat16"),
                       clEnumValN(Precision::Fp16, "fp16", "mixed float16"))};
  Option<Target> device{
      *this, "device", llvm::cl::desc("Without one, the result is for export"),
      llvm::cl::values(clEnumValN(Target::Cpu, "cpu", "the CPU"),
                       clEnumValN(Target::Cuda, "cuda", "an NVIDIA GPU"))};
};
} // namespace

void headwater::registerStages() {
  auto name = [](StringRef flag, void (Stages::*stage)(), StringRef summary) {
    PassPipelineRegistration<StageOptions>(
        flag, summary,
        [stage](OpPassManager &manager, const StageOptions &given) {
          PipelineOptions options = given.get();
          (Stages(manager, options).*stage)();
        });
  };
  name("simplify-stage", &Stages::simplify, "Reaches canonical form");
  name("recognize-stage", &Stages::recognize, "Finds spelled-out composites");
  name("loss-stage", &Stages::loss, "Picks or attaches the loss");
  name("upstream-stage", &Stages::upstream, "Removes work that is never read");
  name("precision-stage", &Stages::precision,
       "Decomposes attention that no library takes, and mixes precisions");
  name("gradients-stage", &Stages::gradients, "Adds the backward pass");
  name("optimizer-stage", &Stages::optimizer, "Adds clipping and the update");
  name("libraries-stage", &Stages::libraries,
       "Leaves only primitives and library calls");
  name("fuse-stage", &Stages::fuse, "Forms kernels");
  name("schedule-stage", &Stages::schedule, "Orders launches and plans memory");
}
