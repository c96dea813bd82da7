// Chooses and launches the kernels of Depthwise.cu.

#include "Depthwise.h"

#include "DepthwiseParameters.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace headwater;
using namespace headwater::cuda;
using enum ConvolutionGeometry::Part;

static constexpr char kPtx[] = {
#embed "Depthwise.ptx"
};

static constexpr int64_t kHalfBytes = sizeof(uint16_t);

static DepthwiseWindow getWindow(const BoundConvolution &op) {
  return {static_cast<int>(op.arrays[Kernel].sizes[2]),
          static_cast<int>(op.strides[0])};
}

/// Whether a thread's channels are one aligned vector, and 32 bits are enough
/// for the tasks, and for offsets within a sample and its padding.
static bool isReachable(const ConvolutionArray &image, int64_t channels) {
  constexpr int64_t most = int64_t{1} << 29, margin = 16;
  const int64_t *sizes = image.sizes, *strides = image.strides;
  return strides[1] == 1 && image.address % (channels * kHalfBytes) == 0 &&
         (sizes[1] | strides[0] | strides[2] | strides[3]) % channels == 0 &&
         std::min(strides[2], strides[3]) > 0 &&
         sizes[2] + margin <= most / strides[2] &&
         sizes[3] + margin <= most / strides[3] &&
         sizes[0] * sizes[2] * sizes[3] <= most;
}

bool cuda::suitsDepthwise(const BoundConvolution &op) {
  const auto &[input, kernel, output] = op.arrays;
  int64_t taps = kernel.sizes[2], stride = op.strides[0];
  if (op.dtype == DType::F32 || op.spatialAxes != 2 || !op.isRegular() ||
      input.sizes[1] != op.groups || output.sizes[1] != op.groups ||
      (taps != 3 && taps != 5 && taps != 7) ||
      (stride != 2 && (stride != 1 || op.result == Input)))
    return false;
  // Every window must reach the input.
  for (int axis : {0, 1})
    if (kernel.sizes[axis + 2] != taps || op.strides[axis] != stride ||
        op.dilations[axis] != 1 || op.pads[axis] >= taps ||
        (output.sizes[axis + 2] - 1) * stride - op.pads[axis] >=
            input.sizes[axis + 2])
      return false;
  int channels = getWindow(op).countChannels();
  return isReachable(input, channels) && isReachable(output, channels);
}

static DepthwiseImage describe(const ConvolutionArray &image) {
  return {image.address,
          image.strides[0] * kHalfBytes,
          static_cast<int32_t>(image.strides[2] * kHalfBytes),
          static_cast<int32_t>(image.strides[3] * kHalfBytes),
          static_cast<int32_t>(image.sizes[2]),
          static_cast<int32_t>(image.sizes[3])};
}

/// Short runs keep more crews busy, but each also reads the rows that it shares
/// with its neighbours.
static int64_t chooseRunLength(int64_t rows, int64_t strips, int64_t crews,
                               DepthwiseWindow window) {
  constexpr int64_t mostRuns = 256, rowsToStart = 2;
  auto countSteps = [&](int64_t length) {
    int64_t read = std::min(length + window.getDepth() - 1, rows);
    return countPieces(strips * countPieces(rows, length), crews) *
           (read + rowsToStart);
  };
  int64_t best = rows;
  for (int64_t runs = 2; runs <= std::min(rows, mostRuns); ++runs)
    if (int64_t length = countPieces(rows, runs);
        countSteps(length) < countSteps(best))
      best = length;
  return best;
}

static DepthwiseParameters shareOut(const BoundConvolution &op,
                                    int64_t processors) {
  const auto &[input, kernel, output] = op.arrays;
  DepthwiseWindow window = getWindow(op);
  int64_t threads = op.groups / window.countChannels();
  int64_t slices = countPieces(threads, kLargestCrew);
  int64_t crewSize = countPieces(threads, slices);
  int64_t crewsOfBlock = window.countThreads() / crewSize;
  int64_t mostParts = std::max<int64_t>(
      processors * window.countBlocksOnProcessor() / slices, 1);

  // The input's gradient may have places that no window reaches.
  auto getLength = [&](int axis) {
    return op.result == Input
               ? countPieces(op.pads[axis] + input.sizes[axis + 2],
                             window.stride)
               : output.sizes[axis + 2];
  };
  int64_t samples = input.sizes[0], rows = getLength(0);
  int64_t strips = countPieces(getLength(1), window.countColumns());
  int64_t runLength =
      chooseRunLength(rows, samples * strips, mostParts * crewsOfBlock, window);
  int64_t runs = countPieces(rows, runLength), tasks = samples * runs * strips;
  return {.input = describe(input),
          .output = describe(output),
          .kernel = toOperand(
              {kernel.address,
               {kernel.strides[0], kernel.strides[2], kernel.strides[3]}},
              op.dtype),
          .channels = static_cast<int32_t>(op.groups),
          .taps = window.taps,
          .topPad = static_cast<int32_t>(op.pads[0]),
          .leftPad = static_cast<int32_t>(op.pads[1]),
          .slices = static_cast<uint32_t>(slices),
          .crewSize = static_cast<uint32_t>(crewSize),
          .tasks = static_cast<uint32_t>(tasks),
          .runs = static_cast<uint32_t>(runs),
          .strips = static_cast<uint32_t>(strips),
          .runLength = static_cast<int32_t>(runLength),
          .parts = static_cast<uint32_t>(
              std::min(mostParts, countPieces(tasks, crewsOfBlock)))};
}

absl::StatusOr<Step> cuda::prepareDepthwise(Context &context,
                                            const BoundConvolution &op) {
  DepthwiseParameters p = shareOut(op, context.gpu.processors);
  int64_t weights = op.arrays[Kernel].count();
  if (op.result == Kernel) {
    Arena &workspace = context.getWorkspace();
    ABSL_RETURN_IF_ERROR(
        workspace.grow(p.parts * weights * int64_t{sizeof(float)}));
    p.partialSums = workspace.getAddress();
  }

  std::vector<Step> steps;
  auto add = [&](const std::string &name, int64_t blocks,
                 int threads) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(
        CUfunction function,
        context.loadKernel({kPtx, sizeof(kPtx)}, name, /*sharedBytes=*/0));
    steps.push_back({"", [&context, function, blocks, threads, p] {
                       return context.launch(function, {blocks}, threads,
                                             Arguments::of(p));
                     }});
    return absl::OkStatus();
  };
  constexpr const char *jobs[] = {"computeInput", "computeKernel",
                                  "computeOutput"};
  ABSL_RETURN_IF_ERROR(add(fmt::format("{}{}Taps{}Stride{}", jobs[op.result],
                                       op.dtype == DType::BF16 ? "Bf16" : "F16",
                                       p.taps, op.strides[0]),
                           int64_t{p.parts} * p.slices,
                           getWindow(op).countThreads()));
  if (op.result == Kernel)
    ABSL_RETURN_IF_ERROR(
        add("addParts", countChunks(weights), kPartsAtOnce * kWarpSize));
  return joinSteps("depthwise", std::move(steps));
}
