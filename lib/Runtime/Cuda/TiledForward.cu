// The forward pass of TiledAttention.cuh.

#include "TiledAttention.cuh"

using namespace headwater::cuda;
using Parameters = TiledAttentionParameters;

namespace {
/// The softmax of a thread's two rows over the keys so far, in base 2.
struct RunningSoftmax {
  /// Turns scores into weights, and scales what has been mixed to match.
  template <int Width>
  MEMBER void advance(Strip<kTile> &scores, float scale, Strip<Width> &mixed) {
    float next[] = {-kInfinity, -kInfinity};
    forEachElement<kTile>([&](int part, int i) {
      next[i / 2] = __builtin_fmaxf(next[i / 2], scores.parts[part][i]);
    });
    // The reference need not be the largest score, only near it.
    constexpr float kSlack = 8;
    if (__nvvm_vote_any_sync(~0U,
                             next[0] * scale > reference[0] + kSlack ||
                                 next[1] * scale > reference[1] + kSlack)) {
      float change[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        next[row] = __builtin_fmaxf(findLargestInRow(next[row]) * scale,
                                    reference[row]);
        change[row] = exp2(reference[row] - next[row]);
        reference[row] = next[row];
        total[row] *= change[row];
      }
      forEachElement<Width>(
          [&](int part, int i) { mixed.parts[part][i] *= change[i / 2]; });
    }
    forEachElement<kTile>([&](int part, int i) {
      float &score = scores.parts[part][i];
      score = exp2(__builtin_fmaf(score, scale, -reference[i / 2]));
      total[i / 2] += score;
    });
  }

  /// The score whose weight is 1.
  float reference[2] = {-__FLT_MAX__, -__FLT_MAX__};
  /// Of the thread's own columns.
  float total[2] = {};
};
} // namespace

/// Rounds the product, rather than fuse it with a later sum.
DEVICE float multiplyApart(float x, float factor) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(factor));
  return x;
}

/// A block has two tiles of queries, and goes through their keys.
template <Form F>
DEVICE void attend(const Parameters &parameters) {
  const AttentionParameters &p = parameters.attention;
  uint32_t pairs = countPairs(parameters.queryTiles);
  Turn turn(parameters, pairs);
  Head head(parameters, turn.head);
  // Under a causal mask, the last queries take longest.
  int firstQuery = (pairs - 1 - turn.pair) * 2 * kTile;
  if (firstQuery >= head.queryCount)
    return;

  int end = head.countVisible(firstQuery + 2 * kTile - 1);
  Tile queries = getFixedFirstTile(), keysAndValues = queries + 2;
  Rows keyRows = head.ofKeys(p.key, p.headSize),
       valueRows = head.ofKeys(p.value, p.valueSize);
  auto getKeys = [&](unsigned key) {
    return keysAndValues + key / kTile % kKeyStages * 2;
  };
  auto fetchKeys = [&](int key) INLINED {
    if (key < end) {
      fetch(getKeys(key), keyRows, key);
      fetch(getKeys(key) + 1, valueRows, key);
    }
    commitFetches();
  };
  fetch(queries, head.ofQueries(p.query, p.headSize), firstQuery);
  fetch(queries + 1, head.ofQueries(p.query, p.headSize), firstQuery + kTile);
#pragma unroll
  for (int stage = 0; stage < kKeyStages - 1; ++stage)
    fetchKeys(stage * kTile);

  int group = getGroup(), query = firstQuery + group * kTile;
  Dropout dropout(parameters, head);
  RunningSoftmax softmax;
  Ramp ramp(head, F.term);
  Strip<F.width> mixed;
  for (int key = 0; key < end; key += kTile) {
    awaitTiles<kKeyStages - 2>();
    fetchKeys(key + (kKeyStages - 1) * kTile);
    if (!head.seesAny(query, key))
      continue;

    // The masks are drawn while the bias arrives, or else during the product.
    Strip<kTile> scores;
    Squares levels[kTile / 16] = {};
    auto drawLevels = [&]() INLINED {
      if (!F.drops)
        return;
#pragma unroll
      for (int k = 0; k < kTile; k += 16)
        levels[k / 16] = dropout.draw(query + getFirstRow(), key + k);
    };
    if constexpr (F.isBiased()) {
      scores = loadStrip<kTile>(
          getBiasTile(parameters, parameters.biasTiles, head, query, key), 0);
      drawLevels();
      beginProducts(scores);
    } else if constexpr (F.term == Term::Alibi) {
      scores = ramp.getStrip<kTile, /*Transposed=*/false>(query, key);
      beginProducts(scores);
    } else {
      beginProducts();
    }
    multiplyRows<F.type, F.width>(scores, queries + group, getKeys(key), 0,
                                  /*adds=*/F.term != Term::None);
    commitProducts();
    if constexpr (!F.isBiased())
      drawLevels();
    awaitProducts(scores);

    if (!head.seesAll(query, key))
      forEachElement<kTile>([&](int part, int i) {
        if (8 * part + i % 2 >=
            head.countVisible(query + getRowOf(i)) - key - getColumnOf(0, 0))
          scores.parts[part][i] = -kInfinity;
      });
    // A bias may be so large that a score less the largest must be exact.
    if constexpr (F.isBiased())
      forEachElement<kTile>([&](int part, int i) {
        scores.parts[part][i] =
            multiplyApart(scores.parts[part][i], p.scale * kLog2E);
      });
    softmax.advance(scores, F.isBiased() ? 1 : p.scale * kLog2E, mixed);
    Squares weights[kTile / 16];
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k)
      weights[k] = packSquares<F.type>(scores, 16 * k);
#pragma unroll
    for (int i = 0; F.drops && i < kTile / 4; ++i)
      weights[i / 4].pairs[i % 4] = dropout.apply(levels[i / 4].pairs[i % 4],
                                                  weights[i / 4].pairs[i % 4]);

    beginProducts(mixed);
#pragma unroll
    for (int k = 0; k < kTile; k += 16)
      addMixed<F.type>(mixed, weights[k / 16], getKeys(key) + 1, k);
    commitProducts();
    awaitProducts(mixed);
  }

  // A row that sees no key gives zeros.
  float factors[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float total = sumRow(softmax.total[row]);
    factors[row] = total == 0 ? 0 : 1 / (total * parameters.keptShare);
    int position = query + getRowOf(2 * row);
    if (p.logSumExp && position < head.queryCount && getLane() % 4 == 0)
      getLogSumExp(p, {head.batch, head.head}, position) =
          softmax.reference[row] / kLog2E + log(total);
  }
  awaitTiles();
  storeRows<F.type>(head.ofQueries(p.result, p.valueSize), query, mixed,
                    queries + group, factors[0], factors[1]);
}

template <Form F>
DEVICE void arrange(const Parameters &p) {
  arrangeBias<F.type, /*Transposed=*/false>(p);
}

/// Narrow heads leave registers for a third block, unless dropout takes them.
static constexpr int countResidentBlocks(Form form) {
  return form.width < kTile && !form.drops ? 3 : 2;
}

TILED_FORMS(attend, attend, /*drops=*/false)
TILED_FORMS(attendDropping, attend, /*drops=*/true)
TILED_TYPES(arrangeBiased, arrange, Term::Bias)
