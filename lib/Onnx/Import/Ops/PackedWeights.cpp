// ONNX Runtime's ops on frozen weights of a few bits, packed into bytes.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// Numbers of `bits` bits, of which each `block` along the last axis share a
/// scale and a zero point.
class Packing {
public:
  Packing(Node &n, int64_t bits, int64_t defaultBlock);

  /// The first `length` numbers in each row of bytes.
  Array unpack(Array bytes, Extent length, bool highFirst = false) const;
  /// Each block's element, for each of the first `length` numbers.
  Array repeat(Array perBlock, Extent length) const;
  /// `scales` and `zeros` have one element for each block. `zeros` may be null.
  Array dequantize(Array numbers, Array scales, Array zeros) const;
  Extent countBytes(Extent length) const { return ceilDiv(length * bits, 8); }
  Extent countBlocks(Extent length) const { return ceilDiv(length, block); }

  Node &n;
  int64_t bits, block;
};
} // namespace

Packing::Packing(Node &n, int64_t bits, int64_t defaultBlock)
    : n(n), bits(bits), block(n.getInt("block_size", defaultBlock)) {
  n.keepWhole();
  if (bits != 2 && bits != 4 && bits != 8)
    unsupported("its weights have {0} bits", bits);
  if (block < 16 || !llvm::isPowerOf2_64(block))
    reject("its block size is {0}, which is no power of 2 from 16 on", block);
}

Array Packing::unpack(Array bytes, Extent length, bool highFirst) const {
  GraphBuilder &b = n.b;
  if (!elementTypeOf(bytes).isUnsignedInteger(8))
    unsupported("its packed numbers are of type {0}", elementTypeOf(bytes));
  int64_t last = rankOf(bytes) - 1;
  Shape shape(shapeOf(bytes));
  shape.push_back(8 / bits);
  Array shifts = castLike(b.iota(shape, last + 1) * b.extent(bits), bytes);
  if (highFirst)
    shifts = static_cast<double>(8 - bits) - shifts;
  Array fields =
      b.binary<ShiftRightOp>(b.unreduce(bytes, shape, last + 1), shifts);
  fields = fields & b.splatLike((1 << bits) - 1, fields);
  shape.pop_back();
  shape.back() *= 8 / bits;
  return b.sliceAxis(b.reshape(fields, shape), last, 0, length);
}

Array Packing::repeat(Array perBlock, Extent length) const {
  GraphBuilder &b = n.b;
  int64_t last = rankOf(perBlock) - 1;
  Shape shape(shapeOf(perBlock));
  shape.push_back(block);
  Array repeated = b.unreduce(perBlock, shape, last + 1);
  shape.pop_back();
  shape.back() *= block;
  return b.sliceAxis(b.reshape(repeated, shape), last, 0, length);
}

Array Packing::dequantize(Array numbers, Array scales, Array zeros) const {
  Extent length = shapeOf(numbers).back();
  Array values = castLike(numbers, scales);
  return (zeros ? values - repeat(castLike(zeros, scales), length)
                : values - (1 << (bits - 1))) *
         repeat(scales, length);
}

static std::pair<Extent, Extent> getMatrixSize(Node &n) {
  int64_t depth = n.getInt("K"), width = n.getInt("N");
  if (depth < 1 || width < 1 || depth > Extent::kMaxSymbol / width)
    reject("its weight has the shape [{0}, {1}]", depth, width);
  return {depth, width};
}

static Array importMatMulNBits(Node &n) {
  Packing packing(n, n.getInt("bits", 4), /*defaultBlock=*/0);
  auto [depth, width] = getMatrixSize(n);
  if (n.getFlag("weight_prepacked") || n.has(4) ||
      typeOf(n.input(1)).getNumElements() == 0)
    unsupported("its weight is reordered or left out");

  // Older files have these as vectors.
  auto getRows = [&](int64_t index, Extent length) {
    n.markBuffer(index);
    return n.reshape(n.input(index), {width, length});
  };
  Extent blocks = packing.countBlocks(depth);
  Array zeros;
  if (n.has(3))
    zeros =
        typeOf(n.input(3)).isFloat()
            ? getRows(3, blocks)
            : packing.unpack(getRows(3, packing.countBytes(blocks)), blocks);
  Array numbers = packing.unpack(
      getRows(1, packing.countBytes(blocks * packing.block)), depth);
  Array x = n.floats(0);
  Array weight =
      packing.dequantize(numbers, castLike(getRows(2, blocks), x), zeros);
  Array y = multiplyMatrices(n, x, moveAxis(weight, 0, 1));
  return n.has(5) ? y + alongAxis(n, n.floats(5), y, rankOf(y) - 1) : y;
}

/// What each four bits stand for in bitsandbytes' two formats, as a share of
/// their block's largest magnitude.
static Array getCodebook(Node &n) {
  static constexpr float kFloats[] = {
      0.0F,         0.0052083335F,  0.6666667F,   1.0F,
      0.33333334F,  0.5F,           0.16666667F,  0.25F,
      0.0F,         -0.0052083335F, -0.6666667F,  -1.0F,
      -0.33333334F, -0.5F,          -0.16666667F, -0.25F};
  // The quantiles of a normal distribution.
  static constexpr float kNormals[] = {
      -1.0F,        -0.6961928F,  -0.52507305F,  -0.3949175F,
      -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
      0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
      0.44070983F,  0.562617F,    0.72295684F,   1.0F};
  int64_t kind = n.getInt("quant_type");
  if (kind != 0 && kind != 1)
    reject("`quant_type` is {0}, but must be 0 or 1", kind);
  return n.b.constant(
      DenseElementsAttr::get(RankedTensorType::get(16, n.b.getF32Type()),
                             ArrayRef(kind == 0 ? kFloats : kNormals)));
}

/// The blocks run through the whole of the weight, which is [N, K].
static Array importMatMulBnb4(Node &n) {
  GraphBuilder &b = n.b;
  Packing packing(n, /*bits=*/4, /*defaultBlock=*/0);
  auto [depth, width] = getMatrixSize(n);
  Extent count = depth * width;
  n.markBuffer(2);
  Array x = n.floats(0),
        bytes = n.reshape(n.input(1), packing.countBytes(count));
  Array codes =
      b.cast(packing.unpack(bytes, count, /*highFirst=*/true), b.getI64Type());
  Array scales =
      n.reshape(castLike(n.floats(2), x), packing.countBlocks(count));
  Array weight = b.reshape(b.take(castLike(getCodebook(n), x), codes, 0) *
                               packing.repeat(scales, count),
                           {width, depth});
  return multiplyMatrices(
      n, x, n.getFlag("transB", true) ? moveAxis(weight, 0, 1) : weight);
}

static Array importGatherBlockQuantized(Node &n) {
  Packing packing(n, n.getInt("bits", 4), /*defaultBlock=*/128);
  Array table = n.inputOfRankAtLeast(0, 2), indices = n.indices(1);
  int64_t rank = rankOf(table);
  if (normalizeAxis(n.getInt("gather_axis", 0), rank) != 0 ||
      normalizeAxis(n.getInt("quantize_axis", 1), rank) != rank - 1)
    unsupported("it does not gather rows whose blocks lie along the last axis");

  auto getRows = [&](int64_t index, Extent length, StringRef what) {
    n.markBuffer(index);
    Shape shape(shapeOf(table));
    shape.back() = length;
    return n.b.take(n.conform(n.input(index), shape, what), indices, 0);
  };
  Extent length = shapeOf(table).back() * (8 / packing.bits);
  Extent blocks = packing.countBlocks(length);
  Array zeros;
  if (n.has(3))
    zeros = packing.unpack(
        getRows(3, packing.countBytes(blocks), "the zero points"), blocks);
  n.floats(2);
  Array scales = getRows(2, blocks, "the scales");
  return packing.dequantize(packing.unpack(n.b.take(table, indices, 0), length),
                            scales, zeros);
}

void onnx_import::addPackedWeightRules(RuleTable &table) {
  table.add("com.microsoft.MatMulNBits", importMatMulNBits)
      .note("The weight is frozen; without `g_idx` or prepacking")
      .mayIgnore({"accuracy_level"});
  table.add("com.microsoft.MatMulBnb4", importMatMulBnb4)
      .note("The weight is frozen")
      .mayIgnore({"training_mode"});
  table.add("com.microsoft.GatherBlockQuantized", importGatherBlockQuantized)
      .flat()
      .note("Of rows of a table of bytes; an index out of range is an error");
}
