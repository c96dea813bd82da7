// cuBLASLt is column-major, so a row-major C = A B is computed as C' = B' A'.
// Large products are tuned: the heuristic's best algorithms are timed once for
// each neighbourhood of sizes, and the winner is kept on disk.

#include "Matmul.h"

#include "headwater/Runtime/DiskCache.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <bit>
#include <cstring>

using namespace headwater;
using namespace headwater::cuda;

static constexpr uint64_t kMaxWorkspaceBytes = uint64_t{32} << 20;

/// Smaller products take less time than launching them does.
static constexpr double kMinTunedFlops = 2e9;
static constexpr int kTunedCandidates = 8;

/// cuBLASLt's description of a product. Copies are independent.
struct MatmulPlanner::Problem {
  Problem(const Cublas &cublas, const BoundMatmul &op);

  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t lhs, rhs, result;
};

static cudaDataType getDataType(DType dtype) {
  if (dtype == DType::F32)
    return CUDA_R_32F;
  return dtype == DType::BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

static bool isRowMajor(const BoundView &view) { return view.strides[2] == 1; }

static int64_t getLeadingStride(const BoundView &view) {
  return std::max(view.strides[1], view.strides[2]);
}

/// The largest power of two, up to 256, that divides the address of every row.
static uint32_t getAlignment(const BoundView &view, DType dtype) {
  uint64_t strides = view.strides[0] | getLeadingStride(view);
  return 1U << std::countr_zero(view.address | strides * getByteWidth(dtype) |
                                kBufferAlignment);
}

/// The same product with a column-major result. Its bias is then along m.
static BoundMatmul toColumnMajor(BoundMatmul op) {
  if (!isRowMajor(op.result))
    return op;
  std::swap(op.m, op.n);
  std::swap(op.lhs, op.rhs);
  for (BoundView *view : {&op.lhs, &op.rhs, &op.result})
    std::swap(view->strides[1], view->strides[2]);
  return op;
}

/// Whether an operand of a column-major product is stored transposed.
static bool isTransposed(const BoundView &view, int64_t rows) {
  return view.strides[1] != 1 || view.strides[2] < rows;
}

MatmulPlanner::Problem::Problem(const Cublas &cublas, const BoundMatmul &op) {
  bool tf32 = op.allowTf32 && op.operandType == DType::F32;
  cublas.cublasLtMatmulDescInit_internal(
      &operation, sizeof(operation),
      tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
  auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    cublas.cublasLtMatmulDescSetAttribute(&operation, attribute, &value,
                                          sizeof(value));
  };
  if (isTransposed(op.lhs, op.m))
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (isTransposed(op.rhs, op.k))
    set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE,
      op.gelu ? (op.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
                         : CUBLASLT_EPILOGUE_GELU_AUX)
              : (op.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT));
  // To cuBLASLt, the gelu is the result, and its input an auxiliary output.
  if (op.gelu) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, op.result.address);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, op.m);
  }
  if (op.bias) {
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, getDataType(op.resultType));
  }

  auto describe = [&](cublasLtMatrixLayoutOpaque_t &layout, DType dtype,
                      const BoundView &view, int64_t rows, int64_t columns) {
    if (isTransposed(view, rows))
      std::swap(rows, columns);
    cublas.cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout),
                                             getDataType(dtype), rows, columns,
                                             getLeadingStride(view));
    auto batch = static_cast<int32_t>(op.batch);
    cublas.cublasLtMatrixLayoutSetAttribute(
        &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof(batch));
    cublas.cublasLtMatrixLayoutSetAttribute(
        &layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        view.strides.data(), sizeof(int64_t));
  };
  describe(lhs, op.operandType, op.lhs, op.m, op.k);
  describe(rhs, op.operandType, op.rhs, op.k, op.n);
  describe(result, op.resultType, op.result, op.m, op.n);
}

/// The alignments of lhs, rhs, addend and result.
static std::array<uint32_t, 4> getAlignments(const BoundMatmul &op) {
  BoundView addend{op.addend ? op.addend : op.result.address,
                   op.result.strides};
  return {getAlignment(op.lhs, op.operandType),
          getAlignment(op.rhs, op.operandType),
          getAlignment(addend, op.resultType),
          getAlignment(op.result, op.resultType)};
}

/// All that an algorithm's validity depends on, but for sizes and strides. No
/// kernel needs more than 16-byte alignment.
static std::string describeKind(const BoundMatmul &op) {
  std::string kind =
      fmt::format("{} {} tf32={} transposed={},{} bias={} addend={} aligned",
                  getName(op.operandType), getName(op.resultType), op.allowTf32,
                  isTransposed(op.lhs, op.m), isTransposed(op.rhs, op.k),
                  op.bias != 0, op.addend != 0);
  for (uint32_t alignment : getAlignments(op))
    kind += fmt::format(" {}", std::min(alignment, 16U));
  return op.gelu ? kind + " gelu" : kind;
}

absl::Status MatmulPlanner::open() {
  if (handle)
    return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(loadCublas().status());
  cublas = &*loadCublas();
  cublasLtHandle_t created = nullptr;
  ABSL_RETURN_IF_ERROR(cublas->check(cublas->cublasLtCreate(&created)));
  handle.reset(created, cublas->cublasLtDestroy);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<MatmulPlanner::Candidate>>
MatmulPlanner::getCandidates(const BoundMatmul &op, Problem &problem,
                             int count) {
  cublasLtMatmulPreferenceOpaque_t preference;
  cublas->cublasLtMatmulPreferenceInit_internal(&preference,
                                                sizeof(preference));
  auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    cublas->cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value,
                                                 sizeof(value));
  };
  auto [lhs, rhs, addend, result] = getAlignments(op);
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspaceBytes);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, std::min(lhs, 16U));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, std::min(rhs, 16U));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, std::min(addend, 16U));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, std::min(result, 16U));
  // The other ways to split k round partial sums to the result's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

  std::vector<Candidate> candidates(count);
  int found = 0;
  cublas->cublasLtMatmulAlgoGetHeuristic(
      handle.get(), &problem.operation, &problem.lhs, &problem.rhs,
      &problem.result, &problem.result, &preference, count, candidates.data(),
      &found);
  if (found == 0)
    return absl::UnimplementedError(fmt::format(
        "cuBLAS cannot multiply {} matrices of {} x {} and {} x {} ({})",
        op.batch, op.m, op.k, op.k, op.n, describeKind(op)));
  candidates.resize(found);
  return candidates;
}

absl::StatusOr<Step> MatmulPlanner::bind(const BoundMatmul &op,
                                         const Problem &problem,
                                         const Candidate &candidate) {
  ABSL_RETURN_IF_ERROR(context.getWorkspace().grow(
      static_cast<int64_t>(candidate.workspaceSize)));
  return Step{"cuBLASLt", [this, op, problem = problem, candidate]() mutable {
                auto toPointer = [](DevicePointer address) {
                  return reinterpret_cast<void *>(address);
                };
                float beta = op.addend ? 1 : 0;
                return cublas->check(cublas->cublasLtMatmul(
                    handle.get(), &problem.operation, &op.scale,
                    toPointer(op.lhs.address), &problem.lhs,
                    toPointer(op.rhs.address), &problem.rhs, &beta,
                    toPointer(op.addend ? op.addend : op.result.address),
                    &problem.result,
                    toPointer(op.gelu ? op.gelu : op.result.address),
                    &problem.result, &candidate.algo,
                    toPointer(context.getWorkspace().getAddress()),
                    candidate.workspaceSize, context.getStream()));
              }};
}

absl::StatusOr<std::string> MatmulPlanner::tune(const BoundMatmul &op,
                                                Problem &problem) {
  ABSL_ASSIGN_OR_RETURN(std::vector<Candidate> candidates,
                        getCandidates(op, problem, kTunedCandidates));
  std::vector<Step> steps;
  for (const Candidate &candidate : candidates) {
    ABSL_ASSIGN_OR_RETURN(steps.emplace_back(), bind(op, problem, candidate));
  }
  ABSL_ASSIGN_OR_RETURN(size_t winner, context.findFastest(steps));
  if (winner == 0)
    return "";
  return std::string(reinterpret_cast<const char *>(&candidates[winner].algo),
                     sizeof(cublasLtMatmulAlgo_t));
}

absl::StatusOr<MatmulPlanner::Candidate>
MatmulPlanner::choose(const BoundMatmul &op, Problem &problem) {
  ABSL_ASSIGN_OR_RETURN(std::vector<Candidate> first,
                        getCandidates(op, problem, 1));

  if (2.0 * static_cast<double>(op.batch * op.m * op.n) *
              static_cast<double>(op.k) <
          kMinTunedFlops ||
      !context.isTuningOn())
    return first.front();

  std::string key =
      fmt::format("{}, cuBLAS {}: {} near {} {} {} {}", context.gpu.name,
                  cublas->cublasLtGetVersion(), describeKind(op),
                  getNeighbourhood(op.batch), getNeighbourhood(op.m),
                  getNeighbourhood(op.n), getNeighbourhood(op.k));
  if (!tuned.contains(key)) {
    DiskCache cache("matmuls");
    std::optional<std::string> winner = cache.lookup(key);
    if (!winner && !op.mayOverwriteResult)
      return first.front();
    if (!winner) {
      ABSL_ASSIGN_OR_RETURN(winner, tune(op, problem));
      cache.store(key, *winner);
    }
    tuned[key] = *winner;
  }

  const std::string &winner = tuned[key];
  cublasLtMatmulAlgo_t algorithm;
  if (winner.size() != sizeof(algorithm))
    return first.front();
  std::memcpy(&algorithm, winner.data(), sizeof(algorithm));
  Candidate candidate{};
  if (cublas->cublasLtMatmulAlgoCheck(
          handle.get(), &problem.operation, &problem.lhs, &problem.rhs,
          &problem.result, &problem.result, &algorithm,
          &candidate) != CUBLAS_STATUS_SUCCESS ||
      candidate.workspaceSize > kMaxWorkspaceBytes)
    return first.front();
  candidate.algo = algorithm;
  return candidate;
}

absl::StatusOr<Step> MatmulPlanner::prepareProduct(const BoundMatmul &matmul) {
  ABSL_RETURN_IF_ERROR(open());
  BoundMatmul op = toColumnMajor(matmul);
  Problem problem(*cublas, op);
  std::string key = fmt::format("{} {} {} {} {}", describeKind(op), op.batch,
                                op.m, op.n, op.k);
  for (const BoundView &view : {op.lhs, op.rhs, op.result})
    key += fmt::format(" {} {}", view.strides[0], getLeadingStride(view));

  Candidate *candidate = choices.lookup(key);
  if (!candidate) {
    ABSL_ASSIGN_OR_RETURN(Candidate chosen, choose(op, problem));
    candidate = &choices.insert(key, chosen);
  }
  return bind(op, problem, *candidate);
}

/// result = bias + addend
absl::StatusOr<Step> MatmulPlanner::prepareEpilogue(const BoundMatmul &op) {
  EpilogueParameters parameters{.batch = op.batch,
                                .rows = op.m,
                                .columns = op.n,
                                .result = toOperand(op.result, op.resultType),
                                .bias = op.bias,
                                .addend = op.addend};
  return context.prepareBuiltin(
      "setToBiasAndAddend", {countBlocks(op.batch * op.m * op.n)}, parameters);
}

absl::StatusOr<Step> MatmulPlanner::prepareWithGelu(const BoundMatmul &op) {
  if (geluProduct.suits(op))
    return geluProduct.prepare(op);
  if (op.gelu && !op.exactGelu && op.k > 0 && op.batch == 1 && op.n % 8 == 0 &&
      !op.addend && (op.bias | op.gelu | op.result.address) % 16 == 0) {
    absl::StatusOr<Step> fused = prepareProduct(op);
    if (!absl::IsUnimplemented(fused.status()))
      return fused;
  }

  BoundMatmul product = op;
  product.gelu = product.slopeAt = product.columnSums = 0;
  GeluParameters p{
      .rows = op.batch * op.m,
      .columns = op.n,
      .result = toOperand(op.result, op.resultType),
      .gelu = toOperand({op.gelu ? op.gelu : op.slopeAt}, op.resultType),
      .columnSums = op.columnSums,
      .isExact = op.exactGelu};
  int64_t parts = countPieces(p.rows, kSummedRows);
  ABSL_ASSIGN_OR_RETURN(Step first, prepare(product));
  ABSL_ASSIGN_OR_RETURN(
      Step second,
      op.gelu ? context.prepareBuiltin("applyGelu",
                                       {countBlocks(p.rows * p.columns)}, p)
              : context.prepareBuiltin("applyGeluSlope",
                                       {parts * countChunks(p.columns)}, p));
  return joinSteps("cuBLASLt (gelu apart)", {first, second});
}

absl::StatusOr<Step> MatmulPlanner::prepare(const BoundMatmul &op) {
  if (op.gelu || op.slopeAt)
    return prepareWithGelu(op);
  if (op.k == 0)
    return prepareEpilogue(op);
  if (!op.bias)
    return prepareProduct(op);
  if (isRowMajor(op.result) && op.bias % 16 == 0) {
    absl::StatusOr<Step> fused = prepareProduct(op);
    if (!absl::IsUnimplemented(fused.status()))
      return fused;
  }

  BoundMatmul product = op;
  product.bias = 0;
  product.addend = op.result.address;
  ABSL_ASSIGN_OR_RETURN(Step first, prepareEpilogue(op));
  ABSL_ASSIGN_OR_RETURN(Step second, prepareProduct(product));
  return joinSteps("cuBLASLt (bias apart)", {first, second});
}
