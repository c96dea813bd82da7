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
  Packing(Node &n, int64_t defaultBlock);

  /// The first `length` numbers in each row of bytes, low bits first.
  Array unpack(Array bytes, Extent length) const;
  /// `scales` and `zeros` have one element for each block. `zeros` may be null.
  Array dequantize(Array numbers, Array scales, Array zeros) const;
  Extent countBytes(Extent length) const { return ceilDiv(length * bits, 8); }
  Extent countBlocks(Extent length) const { return ceilDiv(length, block); }

  Node &n;
  int64_t bits, block;
};
} // namespace

Packing::Packing(Node &n, int64_t defaultBlock)
    : n(n), bits(n.getInt("bits", 4)),
      block(n.getInt("block_size", defaultBlock)) {
  n.keepWhole();
  if (bits != 2 && bits != 4 && bits != 8)
    unsupported("its weights have {0} bits", bits);
  if (block < 16 || !llvm::isPowerOf2_64(block))
    reject("its block size is {0}, which is no power of 2 from 16 on", block);
}

Array Packing::unpack(Array bytes, Extent length) const {
  GraphBuilder &b = n.b;
  if (!elementTypeOf(bytes).isUnsignedInteger(8))
    unsupported("its packed numbers are of type {0}", elementTypeOf(bytes));
  int64_t last = rankOf(bytes) - 1;
  Shape shape(shapeOf(bytes));
  shape.push_back(8 / bits);
  Array shifts = castLike(b.iota(shape, last + 1) * b.extent(bits), bytes);
  Array fields =
      b.binary<ShiftRightOp>(b.unreduce(bytes, shape, last + 1), shifts);
  fields = fields & b.splatLike((1 << bits) - 1, fields);
  shape.pop_back();
  shape.back() *= 8 / bits;
  return b.sliceAxis(b.reshape(fields, shape), last, 0, length);
}

Array Packing::dequantize(Array numbers, Array scales, Array zeros) const {
  GraphBuilder &b = n.b;
  int64_t last = rankOf(numbers) - 1;
  auto repeat = [&](Array perBlock) {
    Shape shape(shapeOf(perBlock));
    shape.push_back(block);
    Array repeated = b.unreduce(castLike(perBlock, scales), shape, last + 1);
    shape.pop_back();
    shape.back() *= block;
    return b.sliceAxis(b.reshape(repeated, shape), last, 0,
                       shapeOf(numbers)[last]);
  };
  Array values = castLike(numbers, scales);
  return (zeros ? values - repeat(zeros) : values - (1 << (bits - 1))) *
         repeat(scales);
}

static Array importMatMulNBits(Node &n) {
  Packing packing(n, /*defaultBlock=*/0);
  Extent depth = n.getInt("K"), width = n.getInt("N");
  if (!isProvablyLess(0, depth) || !isProvablyLess(0, width))
    reject("its weight has the shape {0}", toString({depth, width}));
  // This allows less precision, and does not ask for it.
  n.getInt("accuracy_level", 0);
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

static Array importGatherBlockQuantized(Node &n) {
  Packing packing(n, /*defaultBlock=*/128);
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
      .note("The weight is frozen; without `g_idx` or prepacking");
  table.add("com.microsoft.GatherBlockQuantized", importGatherBlockQuantized)
      .flat()
      .note("Of rows of a table of bytes; an index out of range is an error");
}
