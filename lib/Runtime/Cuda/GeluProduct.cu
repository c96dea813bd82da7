// A matrix product with a gelu or its slope, for Hopper. Neither takes a pass
// over memory of its own, nor any time from the tensor cores.
//
// A block stays on its processor and takes one patch of the result after
// another. One thread loads the factors. Two groups take the patches in turn,
// so that one multiplies while the other finishes its patch. The two blocks of
// a cluster have the same rows, and each loads half of them for both.
//
// The groups hold their patches transposed. So a thread has only four columns,
// whose biases and sums cost next to nothing.

#include "Gelu.cuh"
#include "Transfers.cuh"

#include <initializer_list>

using namespace headwater::cuda;
using Parameters = GeluProductParameters;

/// The tiles along the sides of a patch, and in all of it.
inline constexpr int kRowTiles = kPatchRows / kTile,
                     kColumnTiles = kPatchColumns / kTile,
                     kPatchTiles = kRowTiles * kColumnTiles;
inline constexpr int kStageTiles = kRowTiles + kColumnTiles;

namespace {
struct Patch {
  /// The block's patch of this number, if it `exists`.
  MEMBER Patch(const Parameters &p, uint32_t number) {
    uint32_t task = getBlock() / 2 + number * (countAllBlocks() / 2);
    exists = task < p.rowPatches * p.columnPairs;
    // The columns are taken in bands, whose part of the rhs stays cached.
    uint32_t first = task / (p.rowPatches * kBandPairs) * kBandPairs;
    uint32_t width = clamp(p.columnPairs - first, 1, kBandPairs);
    task -= first * p.rowPatches;
    row = task / width * kPatchRows;
    column = ((first + task % width) * 2 + getBlock() % 2) * kPatchColumns;
  }

  MEMBER int getRow(int tile) const { return row + tile % kRowTiles * kTile; }
  MEMBER int getColumn(int tile) const {
    return column + tile / kRowTiles * kTile;
  }

  static constexpr uint32_t kBandPairs = 16;
  bool exists;
  int row, column;
};

/// Where the factors of a step lie. A step is a tile's depth of one patch.
struct Stage {
  MEMBER explicit Stage(uint32_t step)
      : round(step / kProductStages), index(step % kProductStages) {}

  MEMBER Tile getLhs() const { return getFirstTile() + index * kStageTiles; }
  MEMBER Tile getRhs() const { return getLhs() + kRowTiles; }
  MEMBER Barrier isFull() const { return getBarriers() + index; }
  MEMBER Barrier isEmpty() const { return isFull() + kProductStages; }

  MEMBER static Barrier getBarriers() {
    return {(getFirstTile() + kProductTiles).address};
  }

  uint32_t round, index;
};

/// The tiles through which a group's results leave, and the gelu's inputs
/// arrive.
struct Dock {
  MEMBER Tile getTile(int number) const {
    return getFirstTile() + (kProductStages * kStageTiles + group * kDockTiles +
                             number % kDockTiles);
  }
  MEMBER Barrier hasInput(int tile) const {
    return Stage::getBarriers() +
           (2 * kProductStages + group * kPatchTiles + tile);
  }
  /// Whether this thread talks to the copy engine.
  MEMBER bool isClerk() const {
    return getThreadInBlock() % kGroupThreads == 0;
  }

  MEMBER void loadInput(const Parameters &p, const Patch &patch,
                        int tile) const {
    hasInput(tile).announce(kTileBytes);
    loadBox(getTile(tile), p.gelu, patch.getRow(tile), patch.getColumn(tile),
            hasInput(tile));
  }

  /// Afterwards the tiles that were written may be stored, and those that were
  /// stored before are free.
  MEMBER void meet() const {
    publishTiles();
    if (isClerk())
      awaitStores();
    meetInGroup(3 + group);
  }

  int group;
};

using Sums = Strip<kPatchRows>[kColumnTiles];
} // namespace

DEVICE void awaitTurn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * kGroupThreads)
               : "memory");
}

DEVICE void passTurn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(2 * kGroupThreads)
               : "memory");
}

template <bool RhsByRows>
DEVICE void loadFactors(const Parameters &p) {
  int half = getBlock() % 2 * kPatchRows / 2;
  uint32_t step = 0;
  for (uint32_t number = 0;; ++number) {
    Patch patch(p, number);
    if (!patch.exists)
      break;
#pragma nounroll
    for (uint32_t k = 0; k < p.steps * kTile; k += kTile) {
      Stage stage(step++);
      stage.isEmpty().await(stage.round - 1);
      stage.isFull().announce(kStageTiles * kTileBytes);
      loadBoxForBoth({stage.getLhs().address + half * Tile::kRowBytes}, p.lhs,
                     patch.row + half, k, stage.isFull());
#pragma unroll
      for (int i = 0; i < kColumnTiles; ++i) {
        int column = patch.column + i * kTile;
        loadBox(stage.getRhs() + i, p.rhs, RhsByRows ? k : column,
                RhsByRows ? column : k, stage.isFull());
      }
    }
  }
  // The other block still arrives at this one's barriers.
  for (int i = 0; i < kProductStages; ++i) {
    Stage stage(step + i);
    stage.isEmpty().await(stage.round - 1);
  }
}

template <FloatType Type, bool RhsByRows>
DEVICE void multiply(const Parameters &p, uint32_t number, Sums &sums) {
  auto release = [](uint32_t step) INLINED {
    if (getLane() < 2)
      Stage(step).isEmpty().arriveAt(getLane());
  };
  auto addStep = [&](uint32_t step, auto adds) INLINED {
    Stage stage(step);
    stage.isFull().await(stage.round);
    beginProducts();
#pragma unroll
    for (int k = 0; k < kTile; k += 16)
#pragma unroll
      for (int i = 0; i < kColumnTiles; ++i)
        multiplyWide<Type, RhsByRows>(sums[i], stage.getRhs() + i,
                                      stage.getLhs(), k, adds || k > 0);
    commitProducts();
  };

  uint32_t step = number * p.steps, last = step + p.steps - 1;
  if (number > 0)
    awaitTurn(number % 2);
  addStep(step, std::false_type());
#pragma nounroll
  for (; step < last; ++step) {
    addStep(step + 1, std::true_type());
    awaitEarlierProducts();
    release(step);
  }
  if (Patch(p, number + 1).exists)
    passTurn(number % 2);
  awaitProducts(sums[0], sums[1]);
  release(last);
}

/// Calls `body` with each 16 rows of one of a patch's tiles, and with the
/// thread's four pairs of those. Even pairs are of its first column.
template <typename Body>
DEVICE void forEachSquares(Sums &sums, int tile, Body body) {
#pragma unroll
  for (int row = 0; row < kTile; row += 16) {
    auto *parts =
        sums[tile / kRowTiles].parts + (tile % kRowTiles * kTile + row) / 8;
    float *pairs[] = {parts[0], parts[0] + 2, parts[1], parts[1] + 2};
    body(row, pairs);
  }
}

/// One of the thread's columns.
DEVICE int getOwnColumn(const Patch &patch, int number) {
  return patch.column + number / 2 * kTile + getRowOf(number % 2 * 2);
}

template <FloatType Type, bool Exact, bool RhsByRows>
DEVICE void giveGelu(const Parameters &p, const Patch &patch, uint32_t number) {
  Dock dock{static_cast<int>(number % 2)};
  float biases[2 * kColumnTiles] = {};
#pragma unroll
  for (int i = 0; i < 2 * kColumnTiles; ++i)
    if (int column = getOwnColumn(patch, i); p.bias && column < p.columns)
      biases[i] = at<Half<Type>>(p.bias, column);
  Sums sums;
  multiply<Type, RhsByRows>(p, number, sums);

#pragma unroll
  for (int tile = 0; tile < kPatchTiles; ++tile) {
    Tile inputs = dock.getTile(2 * tile), gelus = inputs + 1;
    forEachSquares(sums, tile, [&](int row, float **pairs) INLINED {
      Squares input, gelu;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float bias = biases[tile / kRowTiles * 2 + i % 2];
        float pair[] = {pairs[i][0] + bias, pairs[i][1] + bias};
        input.pairs[i] = pack<Type>(pair);
#pragma unroll
        for (int j = 0; j < 2; ++j)
          pair[j] = getGelu(unpack<Type>(input.pairs[i], j), Exact);
        gelu.pairs[i] = pack<Type>(pair);
      }
      keepTransposed(inputs, row, input);
      keepTransposed(gelus, row, gelu);
    });
    dock.meet();
    if (dock.isClerk()) {
      storeBox(p.result, patch.getRow(tile), patch.getColumn(tile), inputs);
      storeBox(p.gelu, patch.getRow(tile), patch.getColumn(tile), gelus);
    }
  }
}

template <FloatType Type, bool Exact, bool RhsByRows>
DEVICE void applySlope(const Parameters &p, const Patch &patch,
                       uint32_t number) {
  Dock dock{static_cast<int>(number % 2)};
  if (dock.isClerk()) {
    awaitStores();
#pragma unroll
    for (int tile = 0; tile < kDockTiles; ++tile)
      dock.loadInput(p, patch, tile);
  }
  Sums sums;
  multiply<Type, RhsByRows>(p, number, sums);

  float totals[2 * kColumnTiles] = {};
#pragma unroll
  for (int tile = 0; tile < kPatchTiles; ++tile) {
    dock.hasInput(tile).await(number / 2);
    Squares next = takeTransposed(dock.getTile(tile), 0);
    forEachSquares(sums, tile, [&](int row, float **pairs) INLINED {
      Squares squares = next;
      if (row + 16 < kTile)
        next = takeTransposed(dock.getTile(tile), row + 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float pair[2];
#pragma unroll
        for (int j = 0; j < 2; ++j)
          pair[j] = pairs[i][j] *
                    getGeluSlope(unpack<Type>(squares.pairs[i], j), Exact);
        totals[tile / kRowTiles * 2 + i % 2] += pair[0] + pair[1];
        squares.pairs[i] = pack<Type>(pair);
      }
      keepTransposed(dock.getTile(tile), row, squares);
    });
    dock.meet();
    if (dock.isClerk()) {
      storeBox(p.result, patch.getRow(tile), patch.getColumn(tile),
               dock.getTile(tile));
      if (int next = tile - 1 + kDockTiles; tile > 0 && next < kPatchTiles)
        dock.loadInput(p, patch, next);
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kColumnTiles; ++i) {
    float total = sumRow(totals[i]);
    int column = getOwnColumn(patch, i);
    if (p.columnSums && column < p.columns && getLane() % 4 == 0)
      at<float>(p.columnSums,
                int64_t{patch.row / kPatchRows} * p.columns + column) = total;
  }
}

template <FloatType Type, bool Slope, bool Exact, bool RhsByRows>
DEVICE void run(const Parameters &p) {
  constexpr int kClusterWarps = 2 * kGroupThreads / kWarpSize;
  if (getThreadInBlock() == 0) {
    for (int i = 0; i < kProductStages; ++i) {
      Stage(i).isFull().start(1);
      Stage(i).isEmpty().start(kClusterWarps);
    }
    for (int i = 0; i < 2 * kPatchTiles; ++i)
      Dock{i / kPatchTiles}.hasInput(i % kPatchTiles).start(1);
    for (const MatrixMap *map : {&p.lhs, &p.rhs, &p.result, &p.gelu})
      prefetchMap(*map);
  }
  publishBarriers();
  awaitEarlierKernel();

  // The third group gives its registers to the others.
  if (int group = getGroup(); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (getThreadInBlock() == 2 * kGroupThreads)
      loadFactors<RhsByRows>(p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    for (uint32_t number = group;; number += 2) {
      Patch patch(p, number);
      if (!patch.exists)
        break;
      if constexpr (Slope)
        applySlope<Type, Exact, RhsByRows>(p, patch, number);
      else
        giveGelu<Type, Exact, RhsByRows>(p, patch, number);
    }
    awaitStores();
  }
}

#define DEFINE_KERNEL(NAME, ...)                                               \
  KERNEL __attribute__((flatten, launch_bounds(kProductThreads, 1))) NAME(     \
      __attribute__((grid_constant)) const Parameters p) {                     \
    run<__VA_ARGS__>(p);                                                       \
  }
#define DEFINE_ORDERS(NAME, ...)                                               \
  DEFINE_KERNEL(NAME##ByRows, __VA_ARGS__, true)                               \
  DEFINE_KERNEL(NAME##ByColumns, __VA_ARGS__, false)
#define DEFINE_FORMS(NAME, ...)                                                \
  DEFINE_ORDERS(NAME##Exact, __VA_ARGS__, true)                                \
  DEFINE_ORDERS(NAME##Tanh, __VA_ARGS__, false)
DEFINE_FORMS(geluBf16, FloatType::BF16, false)
DEFINE_FORMS(geluF16, FloatType::F16, false)
DEFINE_FORMS(slopeBf16, FloatType::BF16, true)
DEFINE_FORMS(slopeF16, FloatType::F16, true)
