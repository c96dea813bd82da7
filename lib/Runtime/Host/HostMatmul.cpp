// Matrix products through oneDNN. What it cannot do in one call, or only with
// its slow reference code, is computed in float32 copies in the workspace.

#include "HostMatmul.h"

#include "OneDnn.h"

#include "headwater/Runtime/Host/HostDevice.h"
#include "headwater/Runtime/Host/Reference.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <cstring>

using namespace headwater;
using namespace headwater::onednn;

namespace {

using Sizes = std::array<int64_t, 3>;
} // namespace

std::string headwater::getOneDnnVersion() {
  const dnnl_version_t &version = *dnnl_version();
  return fmt::format("{}.{}.{}", version.major, version.minor, version.patch);
}

static dnnl::memory wrap(DType dtype, Sizes sizes, BoundView view) {
  // oneDNN broadcasts an axis of size 1, and wants a plausible stride for it.
  if (view.strides[0] == 0) {
    sizes[0] = 1;
    view.strides[0] =
        std::max(sizes[1] * view.strides[1], sizes[2] * view.strides[2]);
  }
  dnnl::memory::desc layout({sizes.begin(), sizes.end()}, getDataType(dtype),
                            {view.strides.begin(), view.strides.end()});
  return {layout, getEngine(), reinterpret_cast<void *>(view.address)};
}

/// Calls `body(batch, row)` for each row of a stack of matrices.
static void forEachRow(Sizes sizes,
                       absl::FunctionRef<void(int64_t, int64_t)> body) {
  parallelFor(sizes[0] * sizes[1], [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      body(i / sizes[1], i % sizes[1]);
  });
}

static int64_t getIndex(const BoundView &view, int64_t batch, int64_t row,
                        int64_t column) {
  return batch * view.strides[0] + row * view.strides[1] +
         column * view.strides[2];
}

/// One oneDNN call. Returns nothing if there is no fast way to make it.
static std::optional<Task> prepareDirect(const BoundMatmul &op,
                                         bool acceptSlow) {
  // oneDNN has no broadcast of both operands, and its scale would also apply to
  // the bias. An addend must be in the result already.
  if ((op.batch > 1 && op.lhs.strides[0] == 0 && op.rhs.strides[0] == 0) ||
      (op.bias && op.scale != 1) ||
      (op.addend && op.addend != op.result.address))
    return std::nullopt;

  try {
    dnnl::memory bias;
    Arguments arguments = {
        {DNNL_ARG_SRC, wrap(op.operandType, {op.batch, op.m, op.k}, op.lhs)},
        {DNNL_ARG_WEIGHTS,
         wrap(op.operandType, {op.batch, op.k, op.n}, op.rhs)},
        {DNNL_ARG_DST, wrap(op.resultType, {op.batch, op.m, op.n}, op.result)}};
    if (op.bias)
      bias = arguments[DNNL_ARG_BIAS] =
          wrap(op.resultType, {1, 1, op.n}, {op.bias, {0, op.n, 1}});

    dnnl::post_ops epilogue;
    if (op.scale != 1)
      epilogue.append_eltwise(dnnl::algorithm::eltwise_linear, op.scale, 0);
    if (op.addend)
      epilogue.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(epilogue);

    dnnl::matmul::primitive_desc choice(
        getEngine(), arguments[DNNL_ARG_SRC].get_desc(),
        arguments[DNNL_ARG_WEIGHTS].get_desc(),
        op.bias ? bias.get_desc() : dnnl::memory::desc(),
        arguments[DNNL_ARG_DST].get_desc(), attributes, /*allow_empty=*/true);
    if (!choice || (!acceptSlow && isSlow(choice)))
      return std::nullopt;
    return makeTask({{dnnl::matmul(choice), arguments}});
  } catch (const dnnl::error &) {
    return std::nullopt;
  }
}

/// Without AVX-512, oneDNN's matmul reads an operand where it lies, however far
/// apart its rows are. Its sgemm packs both, and for a large product is up to
/// three times as fast. It does not pack a thin product, and then takes twice
/// as long if the left operand is transposed.
static bool suitsSgemm(const BoundMatmul &op) {
  constexpr int64_t fewRows = 512, leastSide = 64, leastWork = 1 << 28;
  bool hasAvx512 = (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core) ==
                   dnnl_cpu_isa_avx512_core;
  constexpr int64_t thinSide = 264;
  bool isThin = op.m * op.n < thinSide * (op.m + op.n);
  return !hasAvx512 && (!isThin || op.lhs.strides[2] == 1) &&
         op.operandType == DType::F32 && op.resultType == DType::F32 &&
         op.result.strides[2] == 1 && op.batch == 1 && op.m > fewRows &&
         std::min(op.n, op.k) >= leastSide && op.m * op.n >= leastWork / op.k &&
         op.scale != 0;
}

static float *getFloats(DevicePointer address) {
  return reinterpret_cast<float *>(address);
}

/// result = bias + addend, in float32 rows.
static void startResult(const BoundMatmul &op) {
  forEachRow({1, op.m, op.n}, [&](int64_t, int64_t row) {
    int64_t start = row * op.result.strides[1];
    for (int64_t column = 0; column < op.n; ++column)
      getFloats(op.result.address)[start + column] =
          (op.bias ? getFloats(op.bias)[column] : 0) +
          (op.addend ? getFloats(op.addend)[start + column] : 0);
  });
}

static Task prepareSgemm(const BoundMatmul &op) {
  return [op] {
    if (op.bias || (op.addend && op.addend != op.result.address))
      startResult(op);
    auto getOrder = [](const BoundView &view) {
      return view.strides[2] == 1 ? 'N' : 'T';
    };
    auto getStride = [](const BoundView &view) {
      return std::max(view.strides[1], view.strides[2]);
    };
    dnnl_status_t status = dnnl_sgemm(
        getOrder(op.lhs), getOrder(op.rhs), op.m, op.n, op.k, op.scale,
        getFloats(op.lhs.address), getStride(op.lhs), getFloats(op.rhs.address),
        getStride(op.rhs), op.bias || op.addend ? 1 : 0,
        getFloats(op.result.address), getStride(op.result));
    return status == dnnl_success
               ? absl::OkStatus()
               : absl::InternalError("oneDNN's sgemm has failed");
  };
}

absl::StatusOr<Task> headwater::prepareDenseMatmul(const BoundMatmul &matmul) {
  if (suitsSgemm(matmul))
    return prepareSgemm(matmul);
  std::optional<Task> task = prepareDirect(matmul, /*acceptSlow=*/true);
  if (!task)
    return absl::InternalError("oneDNN refuses a dense float32 product");
  return std::move(*task);
}

/// Copies between two views of a stack of matrices, converting the type.
static void copy(Sizes sizes, DType sourceType, BoundView source,
                 DType targetType, BoundView target) {
  // The inner loop runs along the source's memory.
  if (source.strides[2] != 1) {
    std::swap(sizes[1], sizes[2]);
    std::swap(source.strides[1], source.strides[2]);
    std::swap(target.strides[1], target.strides[2]);
  }
  forEachRow(sizes, [&](int64_t batch, int64_t row) {
    for (int64_t column = 0; column < sizes[2]; ++column)
      storeElement(targetType, target.address,
                   getIndex(target, batch, row, column),
                   loadElement(sourceType, source.address,
                               getIndex(source, batch, row, column)));
  });
}

/// result = scale * product + bias + addend
static void applyEpilogue(const BoundMatmul &op, const BoundView &product) {
  forEachRow({op.batch, op.m, op.n}, [&](int64_t batch, int64_t row) {
    for (int64_t column = 0; column < op.n; ++column) {
      int64_t index = getIndex(op.result, batch, row, column);
      float value =
          op.scale * loadElement(DType::F32, product.address,
                                 getIndex(product, batch, row, column));
      if (op.bias)
        value += loadElement(op.resultType, op.bias, column);
      if (op.addend)
        value += loadElement(op.resultType, op.addend, index);
      storeElement(op.resultType, op.result.address, index, value);
    }
  });
}

/// Multiplies dense float32 copies of the operands.
static absl::StatusOr<Task> prepareThroughCopies(const BoundMatmul &op,
                                                 Arena &workspace) {
  DevicePointer end = workspace.getAddress();
  auto makeRoom = [&](Sizes sizes, bool rowMajor) {
    auto [batch, rows, columns] = sizes;
    BoundView view{end,
                   {batch == 1 ? 0 : rows * columns, rowMajor ? columns : 1,
                    rowMajor ? 1 : rows}};
    end += alignTo(batch * rows * columns * int64_t{sizeof(float)});
    return view;
  };
  Sizes lhsSizes = {op.lhs.strides[0] ? op.batch : 1, op.m, op.k};
  Sizes rhsSizes = {op.rhs.strides[0] ? op.batch : 1, op.k, op.n};
  int64_t batch = std::max(lhsSizes[0], rhsSizes[0]);
  BoundMatmul dense{.batch = batch,
                    .m = op.m,
                    .n = op.n,
                    .k = op.k,
                    .lhs = makeRoom(lhsSizes, op.lhs.strides[2] == 1),
                    .rhs = makeRoom(rhsSizes, op.rhs.strides[2] == 1),
                    .result = makeRoom({batch, op.m, op.n}, true)};
  ABSL_RETURN_IF_ERROR(
      workspace.grow(static_cast<int64_t>(end - workspace.getAddress())));
  ABSL_ASSIGN_OR_RETURN(Task multiply, prepareDenseMatmul(dense));

  return [=, multiply = std::move(multiply)]() -> absl::Status {
    copy(lhsSizes, op.operandType, op.lhs, DType::F32, dense.lhs);
    copy(rhsSizes, op.operandType, op.rhs, DType::F32, dense.rhs);
    ABSL_RETURN_IF_ERROR(multiply());
    applyEpilogue(op, dense.result);
    return absl::OkStatus();
  };
}

/// Copies the addend into the result, which the product then adds to.
static std::optional<Task> prepareWithAddend(const BoundMatmul &op) {
  BoundMatmul inPlace = op;
  inPlace.addend = op.result.address;
  std::optional<Task> multiply = prepareDirect(inPlace, /*acceptSlow=*/false);
  if (!multiply || op.result.strides[2] != 1)
    return std::nullopt;
  return [op, multiply = std::move(*multiply)] {
    size_t width = getByteWidth(op.resultType);
    forEachRow({op.batch, op.m, op.n}, [&](int64_t batch, int64_t row) {
      size_t offset = getIndex(op.result, batch, row, 0) * width;
      std::memcpy(reinterpret_cast<void *>(op.result.address + offset),
                  reinterpret_cast<void *>(op.addend + offset), op.n * width);
    });
    return multiply();
  };
}

absl::StatusOr<Task> headwater::prepareHostMatmul(const BoundMatmul &matmul,
                                                  Arena &workspace) {
  if (matmul.k == 0)
    return [matmul] {
      runReference(matmul);
      return absl::OkStatus();
    };

  // oneDNN is only fast with a row-major result: C' = B' A'.
  BoundMatmul op = matmul;
  if (op.result.strides[2] != 1 && !op.bias) {
    std::swap(op.m, op.n);
    std::swap(op.lhs, op.rhs);
    for (BoundView *view : {&op.lhs, &op.rhs, &op.result})
      std::swap(view->strides[1], view->strides[2]);
  }

  if (suitsSgemm(op))
    return prepareSgemm(op);
  std::optional<Task> task = op.addend && op.addend != op.result.address
                                 ? prepareWithAddend(op)
                                 : prepareDirect(op, /*acceptSlow=*/false);
  if (task)
    return std::move(*task);
  return prepareThroughCopies(op, workspace);
}
