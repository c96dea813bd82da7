// The attention of ONNX Runtime's language models, with its cache.

#include "Heads.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
enum GroupQueryInput : uint8_t {
  Query,
  Key,
  Values,
  PastKey,
  PastValues,
  LastPositions,
  TotalLength,
  Cosines,
  Sines,
  PositionIds,
  Bias,
  Sinks,
  KeyScale,
  ValueScale,
  QueryNorm,
  KeyNorm,
  QueryLengths
};
} // namespace

/// Writes each row of `x` into the cache in input `index`, from `starts` on.
/// The cache grows to `length`, and is zero after `x`.
static Array writeToCache(Node &n, int64_t index, Array x, Array starts,
                          Extent length) {
  GraphBuilder &b = n.b;
  Extent past = shapeOf(n.input(index, 4))[2];
  Shape shape = {shapeOf(x)[0], max(length, past)};
  Array position = b.iota(shape, 1), start = b.unreduce(starts, shape, 1);
  Array source =
      where(less(position, start), position, position - start + b.extent(past));
  return b.gather(appendToCache(n, index, x), source, {0, 1, -1, 3}, {0, 2},
                  Bounds::Skip);
}

static void requirePlainCache(Node &n) {
  auto isQuantized = [&](StringRef name) {
    return n.has(name) && n.getString(name) != "NONE";
  };
  if (isQuantized("k_quant_type") || isQuantized("v_quant_type") ||
      n.has(KeyScale) || n.has(ValueScale) || n.getFlag("sliding_window_cache"))
    unsupported("its cache is quantized, or slides");
  if (llvm::any_of(n.values(QueryLengths), std::identity()) || n.wants(3))
    unsupported("it has padded queries after the prompt, or gives its scores");
}

/// The heads of the queries, keys and values, after the norms of the first two.
static SmallVector<Array> getGroupedHeads(Node &n) {
  int64_t heads = n.getInt("num_heads"), keyHeads = n.getInt("kv_num_heads");
  if (heads < 1 || keyHeads < 1 || heads > INT32_MAX || heads % keyHeads != 0)
    reject("{0} query heads do not fit {1} key heads", heads, keyHeads);
  SmallVector<Array> parts;
  if (n.has(Key))
    for (int64_t index : {Query, Key, Values})
      parts.push_back(splitHeads(n, n.floats(index), index ? keyHeads : heads));
  else
    for (Value part :
         split(n, splitHeads(n, n.floats(Query), heads + 2 * keyHeads), 1,
               {heads, keyHeads, keyHeads}))
      parts.push_back(n.b(part));
  for (int64_t index : {Query, Key}) {
    if (!n.has(QueryNorm + index))
      continue;
    double epsilon = n.getFloat(index ? "k_norm_epsilon" : "q_norm_epsilon",
                                n.getFloat("qk_norm_epsilon", 1e-6));
    parts[index] =
        n.b(normalizeLayer(n, parts[index], 3, epsilon, /*center=*/false,
                           QueryNorm + index, -1)[0]);
  }
  // A layer that reads the cache of another has no keys of its own.
  if (!n.has(PastKey) || shapeOf(parts[Key])[2] != 0)
    n.equate(shapeOf(parts[Key])[2], shapeOf(parts[Query])[2],
             "the count of new keys");
  return llvm::map_to_vector(parts, [&](Array part) { return n.refine(part); });
}

/// A softmax over the keys and one more score for each head, whose share goes
/// to no key.
static Array softmaxWithSinks(Node &n, Array scores) {
  if (!n.has(Sinks) && n.getInt("smooth_softmax", 0) <= 0)
    return softmax(scores, 3);
  Array sinks =
      n.b.splat(0, typeOf(scores).withShape(getKeptShape(shapeOf(scores), 3)));
  if (n.has(Sinks))
    sinks = alongAxis(n, n.floats(Sinks), sinks, 1);
  return n.b.sliceAxis(softmax(concatenate(n, {scores, sinks}, 3), 3), 3, 0,
                       shapeOf(scores)[3]);
}

/// The row of the rotary tables for each token. Of the ids of a prompt, only
/// the very first counts.
static Array getRotaryRows(Node &n, Array positions, Array isPrompt) {
  if (!n.has(PositionIds))
    return positions;
  GraphBuilder &b = n.b;
  Array ids = n.indices(PositionIds);
  ids = b.reshape(ids, typeOf(ids).getNumElements());
  Array tokens =
      b.reshape(b.iota(typeOf(positions).getNumElements()), shapeOf(positions));
  return b.take(ids, where(isPrompt, 0, tokens), 0) +
         where(isPrompt, positions, 0);
}

/// A cache may have room for more keys than the bias has.
static Array addBias(Node &n, Array scores) {
  Array bias = castLike(n.input(Bias, 4), scores);
  Extent keys = shapeOf(scores)[3];
  Shape padded(shapeOf(bias));
  padded[3] = max(padded[3], keys);
  bias = n.b.sliceAxis(n.b.pad(bias, padded, Shape(4, 0)), 3, 0, keys);
  return scores + n.broadcastTo(bias, shapeOf(scores));
}

static Array getLastPositions(Node &n, Extent batch) {
  return n.reshape(n.indices(LastPositions), batch);
}

/// Whether each query, at its position, sees each key.
static Array findSeen(Node &n, ShapeRef scores, Array positions) {
  Array key = n.b.iota(scores, 3);
  int64_t window = n.getInt("local_window_size", -1);
  if (window == 0)
    unsupported("its window is empty");
  if (!n.getFlag("causal", true))
    return lessOrEqual(key,
                       alongAxis(n, getLastPositions(n, scores[0]), key, 0));
  Array age = n.b.broadcast(positions, scores, {0, 2}) - key;
  return window > 0 ? isInRange(age, window) : lessOrEqual(0, age);
}

static Results importGroupQueryAttention(Node &n) {
  GraphBuilder &b = n.b;
  requirePlainCache(n);
  SmallVector<Array> parts = getGroupedHeads(n);
  bool hasNewKeys = shapeOf(parts[Key])[2] != 0;

  // A prompt starts at 0, and may be padded. Later tokens end at `seqlens_k`.
  Shape tokens = {shapeOf(parts[Query])[0], shapeOf(parts[Query])[2]};
  Array positions = b.iota(tokens, 1), starts;
  Extent length = n.has(PastKey)
                      ? n.toExtent(castLike(n.scalar(TotalLength), positions))
                      : tokens[1];
  Array isPrompt = equal(b.extent(length), b.extent(tokens[1]));
  if (n.has(PastKey)) {
    starts = where(isPrompt, 0,
                   getLastPositions(n, tokens[0]) + b.extent(1 - tokens[1]));
    positions = positions + b.unreduce(starts, tokens, 1);
  }
  if (n.getFlag("do_rotary")) {
    Array rows = getRotaryRows(n, positions, isPrompt);
    auto lookUp = [&](int64_t index) {
      n.markBuffer(index);
      return b.take(n.input(index, 2), rows, 0);
    };
    Array cosines = lookUp(Cosines), sines = lookUp(Sines);
    parts[Query] = rotate(n, parts[Query], cosines, sines);
    if (hasNewKeys)
      parts[Key] = rotate(n, parts[Key], cosines, sines);
  }
  if (n.has(PastKey))
    for (auto [part, cache] : {std::pair(Key, PastKey), {Values, PastValues}})
      parts[part] = hasNewKeys
                        ? writeToCache(n, cache, parts[part], starts, length)
                        : n.input(cache, 4);

  Array scores = capScores(n, getScores(n, parts[Query], parts[Key]));
  if (n.has(Bias))
    scores = addBias(n, scores);
  scores = where(findSeen(n, shapeOf(scores), positions), scores, -INFINITY);
  return {mergeHeads(attend(n, softmaxWithSinks(n, scores), parts[Values])),
          parts[Key], parts[Values]};
}

void onnx_import::addGroupQueryRules(RuleTable &table) {
  table.add("com.microsoft.GroupQueryAttention", importGroupQueryAttention)
      .note("Without a quantized or sliding cache, or padded later queries")
      .mayIgnore({"kv_cache_bit_width", "q_norm_epsilon", "k_norm_epsilon",
                  "qk_norm_epsilon", "qk_output", "rotary_interleaved",
                  "smooth_softmax"});
}
