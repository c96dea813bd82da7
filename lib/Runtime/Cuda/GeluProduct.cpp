// Chooses and launches the kernels of GeluProduct.cu.

#include "GeluProduct.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace headwater;
using namespace headwater::cuda;

static constexpr char kPtx[] = {
#embed "GeluProduct.ptx"
};

static constexpr unsigned kClusterBlocks = 2;

namespace {
/// Halves whose rows are dense.
struct Matrix {
  DevicePointer address;
  int64_t rows, columns, stride;

  bool isAligned() const {
    return (address | stride * sizeof(uint16_t)) % 16 == 0;
  }
};
} // namespace

static bool isRowMajor(const BoundView &view) { return view.strides[2] == 1; }

/// The lhs, the rhs as it is stored, the result, and the gelu or its input.
static std::array<Matrix, 4> getMatrices(const BoundMatmul &op) {
  return {{{op.lhs.address, op.m, op.k, op.lhs.strides[1]},
           isRowMajor(op.rhs)
               ? Matrix{op.rhs.address, op.k, op.n, op.rhs.strides[1]}
               : Matrix{op.rhs.address, op.n, op.k, op.rhs.strides[2]},
           {op.result.address, op.m, op.n, op.n},
           {op.gelu ? op.gelu : op.slopeAt, op.m, op.n, op.n}}};
}

bool GeluProduct::suits(const BoundMatmul &op) const {
  // Positions and the count of patches have 32 bits.
  constexpr int64_t longest = 1 << 30, mostElements = int64_t{1} << 36;
  // A smaller result leaves processors idle, and cuBLASLt knows this gelu.
  constexpr int64_t fewestElements = 1 << 21;
  if (op.gelu && !op.exactGelu && op.m * op.n < fewestElements)
    return false;
  return context.gpu.architecture == 90 && op.batch == 1 && op.k > 0 &&
         op.k <= kMostGeluDepth && std::max(op.m, op.n) <= longest &&
         op.m * op.n > 0 && op.m * op.n <= mostElements &&
         op.operandType != DType::F32 && op.resultType == op.operandType &&
         op.scale == 1 && !op.addend && !(op.bias && op.slopeAt) &&
         isRowMajor(op.lhs) &&
         std::ranges::all_of(getMatrices(op), &Matrix::isAligned);
}

static absl::StatusOr<MatrixMap> describe(const Driver &driver,
                                          const Matrix &matrix,
                                          cuuint32_t boxRows = kTile) {
  std::array sizes = {static_cast<cuuint64_t>(matrix.columns),
                      static_cast<cuuint64_t>(matrix.rows)};
  cuuint64_t stride = matrix.stride * sizeof(uint16_t);
  std::array<cuuint32_t, 2> box = {kTile, boxRows}, steps = {1, 1};
  CUtensorMap map;
  ABSL_RETURN_IF_ERROR(driver.check(
      driver.cuTensorMapEncodeTiled(
          &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(),
          reinterpret_cast<void *>(matrix.address), sizes.data(), &stride,
          box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describe a matrix"));
  return std::bit_cast<MatrixMap>(map);
}

absl::StatusOr<int> GeluProduct::countClusters(CUfunction function) {
  if (clusters > 0)
    return clusters;
  CUlaunchAttribute size = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                            .value = {.clusterDim = {kClusterBlocks, 1, 1}}};
  CUlaunchConfig configuration = {.gridDimX = kClusterBlocks,
                                  .gridDimY = 1,
                                  .gridDimZ = 1,
                                  .blockDimX = kProductThreads,
                                  .blockDimY = 1,
                                  .blockDimZ = 1,
                                  .sharedMemBytes = kProductSharedBytes,
                                  .attrs = &size,
                                  .numAttrs = 1};
  ABSL_RETURN_IF_ERROR(
      context.driver.check(context.driver.cuOccupancyMaxActiveClusters(
                               &clusters, function, &configuration),
                           "count its processors"));
  return std::max(clusters, 1);
}

absl::StatusOr<Step> GeluProduct::prepare(const BoundMatmul &op) {
  ABSL_ASSIGN_OR_RETURN(
      CUfunction function,
      context.loadKernel(
          {kPtx, sizeof(kPtx)},
          fmt::format("{}{}{}By{}", op.gelu ? "gelu" : "slope",
                      op.operandType == DType::BF16 ? "Bf16" : "F16",
                      op.exactGelu ? "Exact" : "Tanh",
                      isRowMajor(op.rhs) ? "Rows" : "Columns"),
          kProductSharedBytes));
  GeluProductParameters p{
      .bias = op.bias,
      .columnSums = op.columnSums,
      .columns = static_cast<int32_t>(op.n),
      .steps = static_cast<uint32_t>(countPieces(op.k, kTile)),
      .rowPatches = static_cast<uint32_t>(countPieces(op.m, kPatchRows)),
      .columnPairs =
          static_cast<uint32_t>(countPieces(op.n, 2 * int64_t{kPatchColumns}))};
  const Driver &driver = context.driver;
  auto [lhs, rhs, result, gelu] = getMatrices(op);
  ABSL_ASSIGN_OR_RETURN(p.lhs,
                        describe(driver, lhs, kPatchRows / kClusterBlocks));
  ABSL_ASSIGN_OR_RETURN(p.rhs, describe(driver, rhs));
  ABSL_ASSIGN_OR_RETURN(p.result, describe(driver, result));
  ABSL_ASSIGN_OR_RETURN(p.gelu, describe(driver, gelu));

  ABSL_ASSIGN_OR_RETURN(int64_t most, countClusters(function));
  int64_t tasks = int64_t{p.rowPatches} * p.columnPairs;
  Grid grid{.x = kClusterBlocks * std::min(tasks, most),
            .cluster = kClusterBlocks};
  return Step{"fused", [this, function, grid, p] {
                return context.launch(
                    function, grid, kProductThreads, Arguments::of(p),
                    /*startEarly=*/context.isCapturing, kProductSharedBytes);
              }};
}
