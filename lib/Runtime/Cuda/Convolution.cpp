// A large convolution is tuned: cuDNN's best engines are timed once for each
// neighbourhood of sizes, and the winner's name is kept on disk.

#include "Convolution.h"

#include "Depthwise.h"

#include "headwater/Runtime/DiskCache.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>

using namespace headwater;
using namespace headwater::cuda;

static constexpr size_t kTunedCandidates = 16;
static constexpr size_t kMostBuilders = 8;

namespace {
/// A convolution that has no engine yet.
struct Request {
  const BoundConvolution *op;
  std::string key, keyOnDisk;
  bool needsTuning = false;
  absl::StatusOr<std::vector<CudnnEngine>> candidates =
      std::vector<CudnnEngine>();
};
} // namespace

static std::string getKey(const BoundConvolution &op) {
  std::string key = describeKind(op);
  for (const ConvolutionArray &array : op.arrays)
    key += fmt::format(" {} {}", array.sizes, array.strides);
  return key;
}

absl::Status ConvolutionPlanner::open(size_t count) {
  while (handles.size() < count) {
    ABSL_ASSIGN_OR_RETURN(Owned<cudnnHandle_t> handle, context.openCudnn());
    handles.push_back(std::move(handle));
  }
  cudnn = &*loadCudnn();
  return absl::OkStatus();
}

absl::StatusOr<Step> ConvolutionPlanner::bind(const BoundConvolution &op,
                                              const CudnnEngine &engine) {
  return engine.bind(op, *cudnn, handles.front().get(), context.getWorkspace());
}

absl::StatusOr<size_t>
ConvolutionPlanner::race(const BoundConvolution &op,
                         std::span<const CudnnEngine> candidates) {
  std::vector<Step> steps;
  for (const CudnnEngine &engine : candidates) {
    ABSL_ASSIGN_OR_RETURN(steps.emplace_back(), bind(op, engine));
  }
  return context.findFastest(steps);
}

absl::Status
ConvolutionPlanner::buildPlans(std::span<const BoundCommand> commands) {
  std::vector<Request> requests;
  for (const BoundCommand &command : commands) {
    const auto *op = std::get_if<BoundConvolution>(&command);
    if (!op || !op->isRegular() || suitsDepthwise(*op))
      continue;
    std::string key = getKey(*op);
    if (!engines.lookup(key) &&
        std::ranges::find(requests, key, &Request::key) == requests.end())
      requests.push_back({op, key});
  }
  if (requests.empty())
    return absl::OkStatus();
  size_t builders = std::min(requests.size(), kMostBuilders);
  ABSL_RETURN_IF_ERROR(open(builders));

  DiskCache cache("convolutions");
  auto build = [&](Request &request, cudnnHandle_t handle) {
    const BoundConvolution &op = *request.op;
    std::optional<std::string> winner;
    if (op.getFlops() >= kMinTunedFlops && context.isTuningOn()) {
      const ConvolutionArray &output = op.arrays[BoundConvolution::Output];
      request.keyOnDisk = fmt::format(
          "{}, cuDNN {}: {} near {} {}", context.gpu.name,
          cudnn->cudnnGetVersion(), describeKind(op),
          getNeighbourhood(output.sizes[0]), getNeighbourhood(output.count()));
      winner = cache.lookup(request.keyOnDisk);
      request.needsTuning = !winner && op.mayOverwriteResult;
    }
    // Most engines are hopeless at a depthwise one, and take long to time.
    bool isDepthwise =
        op.groups > 1 && op.arrays[BoundConvolution::Kernel].sizes[1] == 1;
    size_t most = isDepthwise ? kTunedCandidates / 4 : kTunedCandidates;
    request.candidates =
        buildEngines(op, *cudnn, handle, request.needsTuning ? most : 1,
                     winner.value_or(""), context.isDeterministic);
  };
  std::atomic<size_t> next = 0;
  context.parallelFor(builders, [&](size_t builder) {
    for (size_t i = next++; i < requests.size(); i = next++)
      build(requests[i], handles[builder].get());
  });

  for (Request &request : requests) {
    if (!request.candidates.ok()) {
      engines.insert(request.key, request.candidates.status());
      continue;
    }
    size_t best = 0;
    if (request.needsTuning) {
      ABSL_ASSIGN_OR_RETURN(best, race(*request.op, *request.candidates));
      cache.store(request.keyOnDisk, (*request.candidates)[best].name);
    }
    engines.insert(request.key, std::move((*request.candidates)[best]));
  }
  return absl::OkStatus();
}

absl::StatusOr<Step> ConvolutionPlanner::prepare(const BoundConvolution &op) {
  if (suitsDepthwise(op))
    return prepareDepthwise(context, op);
  std::string refusal = "its sizes are irregular";
  if (op.isRegular()) {
    BoundCommand command = op;
    ABSL_RETURN_IF_ERROR(buildPlans({&command, 1}));
    const absl::StatusOr<CudnnEngine> &engine = *engines.lookup(getKey(op));
    if (engine.ok())
      return bind(op, *engine);
    refusal = engine.status().message();
  }
  if (op.getFlops() >= kMinTunedFlops && !std::exchange(hasWarned, true))
    fmt::print(stderr,
               "warning: a convolution runs slowly, without cuDNN: {}\n",
               refusal);
  ABSL_ASSIGN_OR_RETURN(
      Step step, context.prepareBuiltin(
                     "convolve", {countBlocks(op.arrays[op.result].count())},
                     ConvolutionParameters{op, toOperand({}, op.dtype).type}));
  step.library = fmt::format("fallback ({})", refusal);
  return step;
}
