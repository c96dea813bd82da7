// With cuDNN, an attention is up to three steps: a small kernel that writes
// cuDNN's seed, lengths and offsets into the workspace; cuDNN's plan; and a
// kernel that clears the rows that cuDNN leaves unwritten.

#include "Attention.h"

#include "AttentionGraph.h"

#include "headwater/Runtime/DiskCache.h"

#include <absl/status/status_macros.h>
#include <cudnn_frontend_version.h>
#include <fmt/format.h>

using namespace headwater;
using namespace headwater::cuda;

/// With more scores than this, the user hears that cuDNN is not being used.
static constexpr int64_t kScoresWorthWarning = int64_t{1} << 22;

/// Packed operands have no batch stride.
static Operand getOperand(const BoundAttention &op, BoundView view) {
  if (op.isPacked())
    view.strides[0] = 0;
  return toOperand(view, op.dtype);
}

static RowOperand getRowOperand(const BoundAttention &op,
                                const AttentionRows &rows) {
  return {getOperand(op, rows.view), rows.heads, rows.size, rows.ofKeys};
}

static Sequences getSequences(const BoundAttention &op) {
  return {op.batch,       op.queryLength, op.keyLength,   op.queryCapacity,
          op.keyCapacity, op.keyLengths,  op.queryStarts, op.keyStarts};
}

//===----------------------------------------------------------------------===//
// Plans
//===----------------------------------------------------------------------===//

absl::Status AttentionPlanner::open() {
  if (handle)
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(handle, context.openCudnn());
  cudnn = &*loadCudnn();
  return absl::OkStatus();
}

absl::Status
AttentionPlanner::buildPlans(std::map<std::string, CudnnAttention> graphs) {
  std::erase_if(graphs, [&](auto &graph) { return plans.lookup(graph.first); });
  if (graphs.empty())
    return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(open());

  DiskCache cache("attention");
  std::string versions = fmt::format(
      "{}, driver {}, cuDNN {}, frontend {}\n", context.gpu.name,
      context.driver.version, cudnn->cudnnGetVersion(), CUDNN_FRONTEND_VERSION);
  std::vector<std::pair<std::string, CudnnAttention>> missing;
  for (auto &[key, graph] : graphs) {
    std::optional<std::string> stored = cache.lookup(versions + key);
    if (Plan plan = stored ? CudnnPlan::load(*stored, handle.get()) : Plan();
        plan.ok())
      plans.insert(key, std::move(plan));
    else
      missing.emplace_back(key, std::move(graph));
  }

  std::vector<absl::StatusOr<std::string>> built(missing.size());
  context.parallelFor(missing.size(), [&](size_t i) {
    built[i] = buildCudnnPlan(missing[i].second);
  });
  for (size_t i = 0; i < missing.size(); ++i) {
    Plan plan = built[i].ok() ? CudnnPlan::load(*built[i], handle.get())
                              : Plan(built[i].status());
    if (plan.ok())
      cache.store(versions + missing[i].first, *built[i]);
    plans.insert(missing[i].first, std::move(plan));
  }
  return absl::OkStatus();
}

/// cuDNN 9.19 then gives gradients that do not fit its result, and with a bias
/// it accesses memory out of bounds.
static bool dropsForOneQuery(const BoundAttention &op) {
  return op.queryLength == 1 && op.dropoutRatio > 0;
}

absl::Status
AttentionPlanner::buildPlans(std::span<const BoundCommand> commands) {
  std::map<std::string, CudnnAttention> graphs;
  for (const BoundCommand &command : commands) {
    const auto *op = std::get_if<BoundAttention>(&command);
    if (!op || !findObstacle(*op).empty() ||
        !findGradientObstacle(*op).empty() || ShortAttention::suits(*op) ||
        tiledAttention.suits(*op) || dropsForOneQuery(*op))
      continue;
    CudnnAttention graph = describeForCudnn(*op, context.isDeterministic);
    graphs.try_emplace(getKey(graph), graph);
  }
  return buildPlans(std::move(graphs));
}

//===----------------------------------------------------------------------===//
// Steps
//===----------------------------------------------------------------------===//

absl::StatusOr<DevicePointer>
AttentionPlanner::upload(const std::vector<float> &values) {
  auto bytes = std::as_bytes(std::span(values));
  std::unique_ptr<Memory> &memory =
      constants[{reinterpret_cast<const char *>(bytes.data()), bytes.size()}];
  if (!memory) {
    ABSL_ASSIGN_OR_RETURN(memory, context.device.allocate(std::ssize(bytes)));
    ABSL_RETURN_IF_ERROR(context.device.write(memory->getAddress(), bytes));
  }
  return memory->getAddress();
}

absl::Status AttentionPlanner::addGapClearing(const BoundAttention &op,
                                              std::vector<Step> &steps) {
  if (!op.isPacked() && !(op.keyLengths && op.isBackward()))
    return absl::OkStatus();
  GapParameters parameters{getSequences(op)};
  RowOperand *next = parameters.operands;
  for (const AttentionRows &rows : getRowOperands(op))
    if (rows.id >= (op.isBackward() ? QueryGrad : Result))
      *next++ = getRowOperand(op, rows);
  // Packed sequences seldom have gaps, so all of their blocks should run at
  // once. Each processor has room for eight.
  constexpr int64_t mostBlocks = 32;
  int64_t gaps = op.batch + 1, resident = int64_t{8} * context.gpu.processors;
  int64_t blocks = op.isPacked()
                       ? std::clamp<int64_t>(resident / gaps, 2, mostBlocks)
                       : mostBlocks;
  ABSL_ASSIGN_OR_RETURN(
      steps.emplace_back(),
      context.prepareBuiltin("clearGaps", {gaps, blocks}, parameters));
  return absl::OkStatus();
}

absl::StatusOr<Step>
AttentionPlanner::prepareCudnn(const BoundAttention &op,
                               const CudnnAttention &graph,
                               std::shared_ptr<CudnnPlan> plan) {
  std::unordered_map<int64_t, void *> operands;
  auto bind = [&](int64_t operand, DevicePointer address) {
    if (address)
      operands[operand] = reinterpret_cast<void *>(address);
    return address;
  };
  DevicePointer scratch = context.getWorkspace().getAddress();
  auto bindScratch = [&](int64_t operand) {
    int64_t size = alignTo((op.batch + 3) * int64_t{sizeof(int64_t)});
    return bind(operand, std::exchange(scratch, scratch + size));
  };

  SetupParameters setup{getSequences(op), op.control, op.dropoutStream};
  if (graph.tensors.contains(Seed)) {
    setup.seed = bindScratch(Seed);
    bind(SeedOffset, setup.seed + 2 * sizeof(int64_t));
  }
  if (graph.tensors.contains(KeyLengths)) {
    setup.queryLengths = bindScratch(QueryLengths);
    setup.keyLengths = bindScratch(KeyLengths);
  }
  for (const AttentionRows &rows : getRowOperands(op)) {
    bind(rows.id, rows.view.address);
    setup.operands[rows.id - Query] = getRowOperand(op, rows);
    if (op.isPacked())
      setup.starts[rows.id - Query] = bindScratch(getStartsOperand(rows.id));
  }
  bind(LogSumExp, op.logSumExp);
  bind(Bias, op.bias.address);
  bind(BiasGrad, op.biasGrad.address);
  for (const CudnnPlan::Constant &constant : plan->getConstants()) {
    bool isSlopes = graph.alibi && &constant == &plan->getConstants().front();
    ABSL_ASSIGN_OR_RETURN(
        DevicePointer address,
        upload(isSlopes ? op.alibiSlopes : constant.elements));
    bind(constant.operand, address);
  }
  auto setupSize =
      static_cast<int64_t>(scratch - context.getWorkspace().getAddress());
  ABSL_RETURN_IF_ERROR(
      context.getWorkspace().grow(setupSize + plan->getWorkspaceSize()));

  std::vector<Step> steps;
  if (setupSize > 0) {
    ABSL_ASSIGN_OR_RETURN(steps.emplace_back(),
                          context.prepareBuiltin("setUpAttention",
                                                 {countBlocks(op.batch + 1)},
                                                 setup));
  }
  steps.push_back({"", [this, plan = std::move(plan), operands, scratch] {
                     return plan->execute(handle.get(), operands,
                                          reinterpret_cast<void *>(scratch));
                   }});
  ABSL_RETURN_IF_ERROR(addGapClearing(op, steps));
  return joinSteps("cuDNN", std::move(steps));
}

absl::StatusOr<AttentionParameters>
AttentionPlanner::getParameters(const BoundAttention &op) {
  DevicePointer slopes = 0;
  if (!op.alibiSlopes.empty()) {
    ABSL_ASSIGN_OR_RETURN(slopes, upload(op.alibiSlopes));
  }
  auto [biasBatch, biasHeads, biasQueries] = getBiasSizes(op);
  return AttentionParameters{.sequences = getSequences(op),
                             .queryHeads = op.queryHeads,
                             .keyHeads = op.keyHeads,
                             .headSize = op.headSize,
                             .valueSize = op.valueSize,
                             .scale = op.scale,
                             .dropoutRatio = op.dropoutRatio,
                             .dropoutStream = op.dropoutStream,
                             .causal = op.causal,
                             .control = op.control,
                             .alibiSlopes = slopes,
                             .logSumExp = op.logSumExp,
                             .query = getOperand(op, op.query),
                             .key = getOperand(op, op.key),
                             .value = getOperand(op, op.value),
                             .result = getOperand(op, op.result),
                             .bias = toOperand(op.bias, op.biasType),
                             .resultGrad = getOperand(op, op.resultGrad),
                             .queryGrad = getOperand(op, op.queryGrad),
                             .keyGrad = getOperand(op, op.keyGrad),
                             .valueGrad = getOperand(op, op.valueGrad),
                             .biasGrad =
                                 toOperand(op.biasGrad, op.biasGradType),
                             .biasSizes = {biasBatch, biasHeads, biasQueries},
                             .windowBefore = op.windowBefore,
                             .windowAfter = op.windowAfter};
}

absl::StatusOr<Step> AttentionPlanner::prepareTiled(const BoundAttention &op) {
  ABSL_ASSIGN_OR_RETURN(AttentionParameters parameters, getParameters(op));
  ABSL_ASSIGN_OR_RETURN(std::vector<Step> steps,
                        tiledAttention.prepare(parameters));
  ABSL_RETURN_IF_ERROR(addGapClearing(op, steps));
  return joinSteps("tiled", std::move(steps));
}

absl::StatusOr<Step>
AttentionPlanner::prepareFallback(const BoundAttention &op,
                                  std::string_view reason) {
  int64_t queries = op.batch * op.queryHeads * op.queryLength;
  int64_t keys = op.batch * op.keyHeads * op.keyLength;
  if (queries * op.keyLength > kScoresWorthWarning &&
      !std::exchange(hasWarned, true))
    fmt::print(stderr, "warning: an attention runs slowly, without cuDNN: {}\n",
               reason);

  ABSL_ASSIGN_OR_RETURN(AttentionParameters parameters, getParameters(op));
  // Each kernel, and its warps.
  std::vector<std::pair<std::string, int64_t>> kernels = {
      {"attend", queries * countChunks(op.valueSize)}};
  if (op.isBackward())
    kernels = {{"computeQueryGrad", queries * countChunks(op.headSize)},
               {"computeKeyAndValueGrads",
                keys * countChunks(std::max(op.headSize, op.valueSize))}};
  if (const int64_t *sizes = parameters.biasSizes; op.biasGrad)
    kernels.emplace_back("computeBiasGrad",
                         sizes[0] * sizes[1] * sizes[2] * op.keyLength);

  std::vector<Step> steps;
  for (const auto &[name, warps] : kernels) {
    ABSL_ASSIGN_OR_RETURN(
        steps.emplace_back(),
        context.prepareBuiltin(name, {countBlocks(warps * kWarpSize)},
                               parameters));
  }
  ABSL_RETURN_IF_ERROR(addGapClearing(op, steps));
  return joinSteps(fmt::format("fallback ({})", reason), std::move(steps));
}

absl::StatusOr<Step> AttentionPlanner::prepare(const BoundAttention &op) {
  if (std::string_view obstacle = findObstacle(op); !obstacle.empty())
    return prepareFallback(op, obstacle);

  std::string refusal(findGradientObstacle(op));
  if (refusal.empty()) {
    if (ShortAttention::suits(op)) {
      ABSL_ASSIGN_OR_RETURN(AttentionParameters parameters, getParameters(op));
      return shortAttention.prepare(parameters);
    }
    if (tiledAttention.suits(op))
      return prepareTiled(op);
    if (dropsForOneQuery(op))
      return prepareFallback(op, "it has dropout and one query");
    CudnnAttention graph = describeForCudnn(op, context.isDeterministic);
    std::string key = getKey(graph);
    ABSL_RETURN_IF_ERROR(buildPlans({{key, graph}}));
    const Plan &plan = *plans.lookup(key);
    if (plan.ok())
      return prepareCudnn(op, graph, *plan);
    refusal = plan.status().message();
  }
  // The other pass may be using masks that the fallback cannot draw.
  if (op.dropoutRatio > 0)
    return absl::UnimplementedError(
        fmt::format("cuDNN refuses an attention with dropout: {}\n"
                    "note: see the limits in docs/runtime.md",
                    refusal));
  return prepareFallback(op, refusal);
}
