// The layers of state-space models, which hand a state from call to call.

#include "Heads.h"
#include "Trips.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static Results importCausalConv(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.input(0, 3);
  int64_t taps = n.fix(shapeOf(n.input(1, 3))[2], "the kernel's length");
  int64_t dilation = n.getInt("dilation", 1);
  if (taps < 1 || taps > kMaxTrips || dilation < 1 ||
      dilation > Extent::kMaxSymbol / taps)
    reject("it cannot have {0} taps with a dilation of {1}", taps, dilation);
  Array kernel = n.conform(n.input(1), {shapeOf(x)[1], 1, taps}, "the kernel");
  Shape past = {shapeOf(x)[0], shapeOf(x)[1], (taps - 1) * dilation};
  Array history = n.has(3) ? n.conform(n.input(3), past, "the past state")
                           : b.splat(0, typeOf(x).withShape(past));
  Array all = concatenate(n, {history, x}, 2), y;
  Extent length = shapeOf(n.refine(x))[2];
  for (int64_t tap : llvm::seq(taps)) {
    Array window = widen(b.sliceAxis(all, 2, tap * dilation, length));
    Array factors = widen(pick(pick(kernel, 2, tap), 1, 0));
    Array term = window * alongAxis(n, factors, window, 1);
    y = y ? y + term : term;
  }
  if (n.has(2))
    y = y + alongAxis(n, widen(n.input(2)), y, 1);
  if (n.getChoice("activation", {"none", "silu", "swish"}) != "none")
    y = y * sigmoid(y);
  return {castLike(y, x), b.sliceAxis(all, 2, length, past[2])};
}

namespace {
/// The axes of linear attention. Each key head has copies of the state, one for
/// each of its value heads, and each copy may serve several queries.
enum Label : uint8_t { Batch, Head, Copy, Key, Column, Query };
} // namespace

static int64_t getHeads(Node &n, StringRef name,
                        std::optional<int64_t> fallback = {}) {
  int64_t heads = n.getInt(name, fallback);
  if (heads < fallback.value_or(1) || heads > Extent::kMaxSymbol)
    reject("`{0}` cannot be {1}", name, heads);
  return heads;
}

namespace {
struct HeadCounts {
  int64_t queries, keys;
  /// 0 for as many as there are of keys.
  int64_t values;
};
} // namespace

static int64_t getWidth(Node &n, Array packed) {
  return n.fix(shapeOf(packed)[2], "the last axis");
}

static StringRef getUpdateRule(Node &n) {
  return n.getChoice("update_rule",
                     {"gated_delta", "gated", "delta", "linear"});
}

/// The queries and the keys take the places of the node's first two inputs.
static Results attendLinearly(Node &n, Array query, Array key,
                              HeadCounts counts) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  int64_t heads = counts.keys, queries = counts.queries, values = counts.values;
  if (queries % heads != 0 || values % heads != 0 ||
      (values != 0 && queries != heads))
    reject("{0} query heads and {1} value heads do not fit {2} key heads",
           queries, values, heads);

  int64_t copies = std::max<int64_t>(values / heads, 1);
  Extent batch = shapeOf(query)[0], length = shapeOf(query)[1];
  auto unpack = [&](Array packed, Shape token) {
    packed = n.conform(packed, {batch, length, product(token)}, "an input");
    token.insert(token.begin(), shapeOf(packed).begin(),
                 shapeOf(packed).end() - 1);
    return b.reshape(widen(packed), token);
  };
  int64_t keyWidth = getWidth(n, key) / heads,
          width = getWidth(n, n.input(2, 3)) / (heads * copies);
  if (keyWidth == 0 || width == 0)
    reject("its heads have no elements");
  Array q = unpack(query, {heads, queries / heads, keyWidth});
  Array k = unpack(key, {heads, keyWidth}),
        v = unpack(n.floats(2), {heads, copies, width});
  Array decay, beta;
  if (getUpdateRule(n).contains("gated")) {
    bool isPerHead = getWidth(n, n.input(4, 3)) == heads * copies;
    decay =
        exp(unpack(n.floats(4), {heads, copies, isPerHead ? 1 : keyWidth, 1}));
  }
  if (getUpdateRule(n).contains("delta"))
    beta = unpack(n.floats(5), getWidth(n, n.input(5, 3)) == 1
                                   ? Shape{1, 1, 1}
                                   : Shape{heads, copies, 1});

  Shape stored = {batch, heads * copies, keyWidth, width};
  Array first = n.has(3) ? n.conform(n.floats(3), stored, "the past state")
                         : b.splat(0, typeOf(n.input(0)).withShape(stored));
  Axes inState = {Batch, Head, Copy, Key, Column};
  Axes inValue = {Batch, Head, Copy, Column};
  auto step = [&](Array time, ArrayRef<Value> carried) {
    auto now = [&](Array x) { return pickAt(n, n.refine(x), 1, time); };
    Array state = b(carried[0]), change = now(v);
    if (decay)
      state = state * b.broadcastTo(now(decay), shapeOf(state));
    if (beta) {
      Array held =
          b.matmul(state, inState, now(k), {Batch, Head, Key}, inValue);
      change = (change - held) * b.broadcastTo(now(beta), shapeOf(held));
    }
    state =
        state + b.matmul(now(k), {Batch, Head, Key}, change, inValue, inState);
    Results results = {state,
                       b.matmul(now(q), {Batch, Head, Query, Key}, state,
                                inState, {Batch, Head, Copy, Query, Column})};
    if (n.wants(2))
      results.push_back(state);
    return results;
  };
  batch = stored[0] = shapeOf(n.refine(q))[0];
  length = shapeOf(n.refine(q))[1];
  Value start = b.reshape(widen(n.refine(first)),
                          {batch, heads, copies, keyWidth, width});
  Results ends = repeat(n, length, start, step);

  double scale = n.getFloat("scale", 0);
  Array y = moveAxis(b(ends[1]), 0, 1) *
            (scale != 0 ? scale : 1 / std::sqrt(keyWidth));
  y = b.reshape(y, {batch, length, queries * copies * width});
  Results results = {castLike(y, n.input(0)),
                     castLike(b.reshape(ends[0], stored), first)};
  stored.insert(stored.begin() + 1, length);
  if (n.wants(2))
    results.push_back(
        castLike(b.reshape(moveAxis(b(ends[2]), 0, 1), stored), first));
  return results;
}

static Results importLinearAttention(Node &n) {
  StringRef rule = getUpdateRule(n);
  if (n.has(4) != rule.contains("gated") || n.has(5) != rule.contains("delta"))
    reject("its decay and beta do not fit the rule '{0}'", rule);
  return attendLinearly(n, n.input(0, 3), n.input(1, 3),
                        {getHeads(n, "q_num_heads"),
                         getHeads(n, "kv_num_heads"),
                         getHeads(n, "v_num_heads", 0)});
}

/// Here `kv_num_heads` counts the value heads. There may be fewer of the
/// queries or the keys, each of which then serves several.
static Results importMicrosoftLinearAttention(Node &n) {
  int64_t heads = getHeads(n, "kv_num_heads"),
          queries = getHeads(n, "q_num_heads");
  int64_t size = std::max<int64_t>(getWidth(n, n.input(0, 3)) / queries, 1);
  auto fillHeads = [&](Array x) {
    int64_t given = getWidth(n, x) / size;
    if (given == 0 || heads % given != 0)
      return x;
    return mergeHeads(repeatHeads(n, splitHeads(n, x, given), heads));
  };
  return attendLinearly(n, fillHeads(n.input(0)), fillHeads(n.input(1, 3)),
                        {std::max(queries, heads), heads, 0});
}

/// ONNX Runtime had these ops first, and has options for its decoding loops.
template <Results (*Import)(Node &)>
static Results withoutOptions(Node &n) {
  for (StringRef name :
       {"channels_last", "input_channel_offset", "input_channels",
        "state_length", "state_update_capacity", "state_window"})
    if (n.getInt(name, 0) != 0)
      unsupported("it has `{0}`, which is not supported", name);
  if (n.getInt("ndim", 1) != 1 || n.getInt("state_channels_last", -1) > 0)
    unsupported("its input or its state has another layout");
  return Import(n);
}

/// Gives the decay and the beta of a linear attention.
static Results importAttentionGates(Node &n) {
  n.keepWhole();
  Array x = widen(n.input(0, 3));
  Array decay = softplus(x + alongAxis(n, n.floats(1), x, 2)) *
                alongAxis(n, n.floats(2), x, 2);
  return {castLike(decay, n.floats(0)),
          n.has(3) ? sigmoid(n.floats(3)) : Array()};
}

void onnx_import::addStatefulRules(RuleTable &table) {
  table.add("CausalConvWithState", importCausalConv);
  table.add("com.microsoft.CausalConvWithState",
            withoutOptions<importCausalConv>);
  table.add("com.microsoft.LinearAttentionGate", importAttentionGates);
  StringRef recurs = "Takes a token at a time, as a recurrent layer does";
  table.add("LinearAttention", importLinearAttention).note(recurs);
  table
      .add("com.microsoft.LinearAttention",
           withoutOptions<importMicrosoftLinearAttention>)
      .note(recurs)
      .mayIgnore({"chunk_size"});
}
