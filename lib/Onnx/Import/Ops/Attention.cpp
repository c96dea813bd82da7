// ONNX's Attention and RotaryEmbedding.

#include "Heads.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// Adds the attention mask, which hides the keys past its end.
static Array applyMask(Node &n, Array scores, Array mask) {
  GraphBuilder &b = n.b;
  bool isBool = typeOf(mask).isBool();
  if (!isBool)
    mask = castLike(mask, scores);
  Extent keys = shapeOf(scores).back(),
         given = rankOf(mask) ? shapeOf(mask).back() : 1;
  if (n.opset >= 24 && given != 1 && n.getExampleValue(keys - given) != 0) {
    n.requireAtMost(given, keys, "the mask's last axis");
    Shape shape(shapeOf(mask));
    shape.back() = keys;
    mask = b.pad(mask, shape, Shape(shape.size(), 0), {},
                 getLimit(b, elementTypeOf(mask), /*greatest=*/false));
  }
  mask = n.broadcastTo(mask, shapeOf(scores));
  return isBool ? where(mask, scores, -INFINITY) : scores + mask;
}

/// Hides the keys that are padding, in the future, or outside a query's window.
static Array hideByPosition(Node &n, Array scores) {
  GraphBuilder &b = n.b;
  Shape shape(shapeOf(scores));
  Array key = b.iota(shape, 3), query = b.iota(shape, 2);
  auto show = [&](Array isSeen) { scores = where(isSeen, scores, -INFINITY); };
  // The queries follow the past keys, or are the last of those that are there.
  if (n.has(4))
    query = query + b.extent(shapeOf(n.input(4, 4))[2]);
  if (n.has(6)) {
    Array length = alongAxis(n, n.indices(6), key, 0);
    show(less(key, length));
    if (!n.has(4))
      query = query + length - b.extent(shape[2]);
  }
  if (n.getFlag("is_causal"))
    show(lessOrEqual(key, query));
  if (int64_t size = n.getInt("left_window_size", -1); size >= 0)
    show(lessOrEqual(query - key, b.extent(size)));
  if (int64_t size = n.getInt("right_window_size", -1); size >= 0)
    show(lessOrEqual(key - query, b.extent(size)));
  return scores;
}

/// A softmax over the keys, which gives zeros where all of them are hidden.
static Array softmaxOrZeros(Node &n, Array scores) {
  // This spelling is the one that becomes an attention op, whose gradient is
  // finite. A cap or an output of scores keeps it from that.
  if (n.getFloat("softcap", 0) == 0 && !n.wants(3)) {
    Array probabilities = softmax(scores, 3);
    return where(isNaN(probabilities), 0, probabilities);
  }
  Array isEmpty =
      n.b.unreduce(equal(n.b.reduce(Reduction::Max, scores, 3), -INFINITY),
                   shapeOf(scores), 3);
  return where(isEmpty, 0, softmax(where(isEmpty, 0, scores), 3));
}

static Results importAttention(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  int64_t keyHeads = n.getInt("kv_num_heads", 0);
  Array query = splitHeads(n, n.floats(0), n.getInt("q_num_heads", 0));
  Array key = appendToCache(n, 4, splitHeads(n, n.floats(1), keyHeads));
  Array value = appendToCache(n, 5, splitHeads(n, n.floats(2), keyHeads));

  Array scaled = getScores(n, query, key), capped = capScores(n, scaled);

  Array masked =
      hideByPosition(n, n.has(3) ? applyMask(n, capped, n.input(3)) : capped);
  Array precise =
      b.cast(masked, n.getType("softmax_precision", elementTypeOf(masked)));
  bool mayHideRows = n.has(3) || n.has(6) || n.has("left_window_size");
  Array probabilities = castLike(
      mayHideRows ? softmaxOrZeros(n, precise) : softmax(precise, 3), masked);

  Array y = attend(n, probabilities, value);
  Array stages[] = {scaled, capped, masked, probabilities};
  return {rankOf(n.input(0)) == 3 ? mergeHeads(y) : y, key, value,
          stages[normalizeAxis(n.getInt("qk_matmul_output_mode", 0), 4)]};
}

static Array importRotaryEmbedding(Node &n) {
  n.keepWhole();
  Array positions =
      n.has(3) ? n.b.cast(n.input(3, 2), n.b.getI64Type()) : Array();
  return embedPositions(n, 1, positions, n.getInt("num_heads", 0));
}

void onnx_import::addAttentionRules(RuleTable &table) {
  table.add("Attention", importAttention);
  table.add("RotaryEmbedding", importRotaryEmbedding);
}
