// ONNX Runtime's attentions, and its ops on their positions.

#include "Heads.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

//===----------------------------------------------------------------------===//
// Positions
//===----------------------------------------------------------------------===//

static Array importMicrosoftRotaryEmbedding(Node &n) {
  Array x = n.inputOfRankAtLeast(0, 3), positions = n.indices(1);
  // One position is that of the first token.
  if (rankOf(positions) != 2)
    positions = castLike(n.scalar(1), positions) +
                n.b.iota({1, shapeOf(x)[rankOf(x) - 2]}, 1);
  int64_t heads = n.getInt("num_heads", 0);
  if (heads == 0)
    heads = n.fix(floorDiv(shapeOf(x).back(), 2 * shapeOf(n.input(2, 2))[1]),
                  "the count of heads");
  return embedPositions(n, 2, positions, heads);
}

/// The inputs are the angles, and the queries and the keys, each followed by
/// its rotated halves.
static Results importGemmaRotaryEmbedding(Node &n) {
  Array angles = insertAxis(n.input(0, 3), 1);
  Results results;
  for (int64_t index : {1, 3}) {
    Array x = n.floats(index);
    auto spread = [&](Array factor) {
      return n.broadcastTo(castLike(factor, x), shapeOf(x));
    };
    results.push_back(
        x * spread(cos(angles)) +
        n.conform(n.floats(index + 1), shapeOf(x), "the rotated halves") *
            spread(sin(angles)));
  }
  return results;
}

/// T5's bucket for each distance up to `farthest`. Half of the buckets hold one
/// distance each, and the others grow geometrically.
static Array listBuckets(GraphBuilder &b, int64_t count, int64_t farthest) {
  constexpr int64_t maxDistance = 1 << 16;
  int64_t exact = count / 2;
  if (exact < 1 || farthest <= exact || farthest > maxDistance)
    unsupported("it has {0} buckets for distances up to {1}", count, farthest);
  auto getGrowth = [&](int64_t distance) {
    return std::log(static_cast<float>(distance) / static_cast<float>(exact));
  };
  Shape buckets(AxesRef(getAxes(exact)));
  for (int64_t distance : llvm::seq_inclusive(exact, farthest))
    buckets.push_back(std::min(
        exact + static_cast<int64_t>(getGrowth(distance) / getGrowth(farthest) *
                                     static_cast<float>(count - exact)),
        count - 1));
  return b.extents(buckets);
}

static Array importRelativePositionBias(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  // The table's shape is [buckets, heads], but its elements lie head by head.
  Array table = n.input(0, 2);
  int64_t count = n.fix(shapeOf(table)[0], "the count of buckets");
  table = b.reshape(table, {shapeOf(table)[1], count});
  Shape pairs;
  for (int64_t index : {1, 2})
    pairs.push_back(n.toExtent(b.cast(n.scalar(index), b.getI64Type())));
  Array age = b.iota(pairs, 0) - b.iota(pairs, 1);
  bool looksAhead = n.getFlag("is_bidirectional");
  int64_t farthest = n.getInt("max_distance");
  Array buckets = listBuckets(b, looksAhead ? count / 2 : count, farthest);
  Array distance = looksAhead ? abs(age) : max(age, 0);
  Array bucket = b.take(buckets, min(distance, b.extent(farthest)), 0);
  if (looksAhead)
    bucket = where(less(age, 0), bucket + b.extent(count / 2), bucket);
  return insertAxis(b.take(table, bucket, 1), 0);
}

//===----------------------------------------------------------------------===//
// Attention and MultiHeadAttention
//===----------------------------------------------------------------------===//

/// Whether each key is no later than each query, which follows `past` keys.
static Array getCausalMask(Array scores, Extent past) {
  GraphBuilder &b = scores.getBuilder();
  return lessOrEqual(b.iota(shapeOf(scores), 3),
                     b.iota(shapeOf(scores), 2) + b.extent(past));
}

/// What ONNX Runtime's attentions do with their heads. A mask is a length for
/// each row, or 0 for each key or pair that is hidden.
static Array attendAsMicrosoft(Node &n, Array query, Array key, Array value,
                               int64_t maskIndex, int64_t biasIndex) {
  GraphBuilder &b = n.b;
  Array scores = getScores(n, query, key);
  ShapeRef shape = shapeOf(scores);
  if (n.has(biasIndex))
    scores = scores + n.broadcastTo(n.floats(biasIndex), shape);
  if (n.has(maskIndex)) {
    Array mask = n.indices(maskIndex), position = b.iota(shape, 3);
    if (rankOf(mask) > 3 || rankOf(mask) == 0 ||
        (rankOf(mask) == 1 && isProvablyUnequal(shapeOf(mask)[0], shape[0])))
      unsupported("its mask has the shape {0}", toString(shapeOf(mask)));
    if (rankOf(mask) == 2)
      mask = insertAxis(mask, 1);
    Array isSeen = rankOf(mask) == 1
                       ? less(position, alongAxis(n, mask, position, 0))
                       : less(0, n.broadcastTo(insertAxis(mask, 1), shape));
    scores = scores + where(isSeen, b.splatLike(0, scores),
                            n.getFloat("mask_filter_value", -10000));
  }
  if (n.getFlag("unidirectional"))
    scores =
        where(getCausalMask(scores, shape[3] - shape[2]), scores, -INFINITY);
  return mergeHeads(attend(n, softmax(scores, 3), value));
}

static void expectAtMost(Node &n, int64_t numInputs, int64_t numOutputs) {
  for (int64_t index : getRange(numInputs, n.getNumInputs()))
    if (n.has(index))
      unsupported("it has input {0}, which is for generating text", index);
  if (n.wants(numOutputs) || n.getFlag("do_rotary"))
    unsupported("it has an output or a rotation that is for generating text");
}

static Results importMicrosoftAttention(Node &n) {
  expectAtMost(n, 6, 2);
  if (n.getFlag("past_present_share_buffer") && n.has(4))
    unsupported("it has a shared cache");
  Array projected = multiplyMatrices(n, n.input(0, 3), n.input(1, 2));
  if (n.has(2))
    projected = projected + alongAxis(n, n.floats(2), projected, 2);
  Shape sizes(AxesRef(n.getInts("qkv_hidden_sizes")));
  if (sizes.size() != 3)
    sizes.assign(3, floorDiv(shapeOf(projected)[2], 3));
  SmallVector<Array> parts;
  for (Value part : split(n, projected, 2, sizes))
    parts.push_back(splitHeads(n, n.b(part), n.getInt("num_heads")));
  if (n.has(4))
    for (int64_t i : {1, 2})
      parts[i] = concatenate(n, {pick(n.input(4, 5), 0, i - 1), parts[i]}, 2);
  Array y = attendAsMicrosoft(n, parts[0], parts[1], parts[2], 3, 5);
  return n.wants(1) ? Results{y, stack(n, {parts[1], parts[2]}, 0)}
                    : Results{y};
}

/// The queries, keys and values. The last input that is there may pack the rest
/// with its own, as [batch, position, heads, part, size].
static SmallVector<Array> unpackInputs(Node &n) {
  SmallVector<Array> parts;
  while (parts.size() < 2 && n.has(std::ssize(parts) + 1))
    parts.push_back(n.floats(std::ssize(parts)));
  int64_t last = std::ssize(parts);
  if (last == 2) {
    parts.push_back(n.floats(last));
    return parts;
  }
  // These are the images of diffusion models, whose scores would fill a GPU.
  n.keepWhole();
  Array packed = n.input(last, 5);
  n.equate(shapeOf(packed)[2], n.getInt("num_heads"), "the count of heads");
  n.equate(shapeOf(packed)[3], 3 - last, "the count of packed parts");
  for (int64_t part : llvm::seq(3 - last))
    parts.push_back(mergeHeads(moveAxis(pick(packed, 3, part), 1, 2)));
  return parts;
}

static Results importMultiHeadAttention(Node &n) {
  expectAtMost(n, 8, 3);
  SmallVector<Array> parts = unpackInputs(n);
  Extent start;
  for (int64_t index : {0, 1, 2}) {
    Array x = parts[index];
    if (n.has(3) && rankOf(x) == 3) {
      x = x + alongAxis(n,
                        n.b.sliceAxis(n.input(3, 1), 0, start, shapeOf(x)[2]),
                        x, 2);
      start += shapeOf(x)[2];
    }
    x = splitHeads(n, x, n.getInt("num_heads"));
    parts[index] = index ? appendToCache(n, index + 5, x) : x;
  }
  return {attendAsMicrosoft(n, parts[0], parts[1], parts[2], 4, 5), parts[1],
          parts[2]};
}

void onnx_import::addFusedAttentionRules(RuleTable &table) {
  table.add("com.microsoft.Attention", importMicrosoftAttention)
      .note("Without rotation or a shared cache")
      .mayIgnore({"mask_filter_value", "rotary_embedding_dim"});
  table.add("com.microsoft.MultiHeadAttention", importMultiHeadAttention)
      .note("Without a shared cache")
      .mayIgnore({"mask_filter_value"});
  table.add("com.microsoft.RotaryEmbedding", importMicrosoftRotaryEmbedding)
      .mayIgnore({"is_packed_batching", "scale"});
  table.add("com.microsoft.GemmaRotaryEmbedding", importGemmaRotaryEmbedding);
  table.add("com.microsoft.RelativePositionBias", importRelativePositionBias);
}
