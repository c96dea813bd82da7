// Kernels that store pieces of an array, or read through strided pads.

#include "KernelTest.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

TEST_P(KernelTest, AGatesTwoGradientsAreStoredAndSummedTogether) {
  Values results;
  for (int64_t width : {1024, 1030}) {
    Array both = b.cast(input({m, n, 2 * width}, bf16), f32);
    Array grad = b.cast(input({m, n, width}, bf16), f32);
    Array gate = b.make<SigmoidOp>(b.sliceAxis(both, 2, 0, width));
    Array value = b.sliceAxis(both, 2, width, width);
    Array joined = b.concat({b.cast(grad * value * gate * (1 - gate), bf16),
                             b.cast(grad * gate, bf16)},
                            2);
    results.insert(results.end(),
                   {joined, b.cast(b.sum(b.cast(joined, f32), {0, 1}), bf16)});
  }
  check(results,
        {{{"m", 0}, {"n", 3}}, {{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 13}}});
  EXPECT_EQ(countJoins(), GetParam() == Target::Cpu ? 0U : 2U);
}

TEST_P(KernelTest, RotatedPiecesAreStoredBeforeTheyAreSummed) {
  auto rotate = [&](int64_t heads) {
    Array x = input({m, n, heads, 64}, bf16);
    Array turned =
        b.concat({b.sliceAxis(x, 3, 32, 32), -b.sliceAxis(x, 3, 0, 32)}, 3);
    return b.reshape(turned + x, {m, n, heads * 64});
  };
  Array joined = b.concat({rotate(4), rotate(2), input({m, n, 128}, bf16)}, 2);
  check({joined, b.sum(b.cast(joined, f32), {0, 1})},
        {{{"m", 0}, {"n", 3}}, {{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 13}}});
  EXPECT_EQ(countJoins(), GetParam() == Target::Cpu ? 0U : 1U);
}

TEST_P(KernelTest, APoolsGradientIsSummedAndStored) {
  Values results;
  for (auto [step, width] :
       {std::pair<int64_t, int64_t>(2, 6), {3, 6}, {2, 7}}) {
    Shape shape = {m, 5, width, 16};
    Array x = input(shape), pooled = input({m, 5, 2, 16});
    auto spread = [&](Array part, int64_t start) {
      return b.pad(part, shape, {0, 0, start, 0}, {1, 1, step, 1});
    };
    Array grad = spread(pooled, 1) + spread(pooled * 3, 2);
    grad = where(lessOrEqual(b.make<ReluOp>(x), 0), 0, grad);
    Array sums = b.sum(grad * x, {0, 1, 2});
    results.push_back(grad + b.broadcast(sums, shape, 3));
    results.push_back(b.sumAll(spread(input({m, 5, 2, 16}, f32, 0, 1), 0)));
  }
  check(results, {{{"m", 0}}, {{"m", 1}}, {{"m", 23}}});
}

TEST_P(KernelTest, AnImagesChannelsArePaddedInItsPatches) {
  Array image = b.transpose(b.cast(input({m, 3, 6, 8}), bf16), {0, 2, 3, 1});
  Array framed = b.pad(image, {m, 10, 12, 3}, {0, 1, 3, 0});
  Array patches =
      b.transpose(b.reshape(framed, {m, 5, 2, 6, 2, 3}), {0, 1, 3, 2, 4, 5});
  check({b.pad(b.reshape(patches, {m, 5, 6, 12}), {m, 5, 6, 16}, {0, 0, 0, 0}),
         b.pad(image, {m, 6, 8, 8}, {0, 0, 0, 2})},
        {{{"m", 0}}, {{"m", 1}}, {{"m", 19}}});
}

TEST_P(KernelTest, RollsAlongEachAxis) {
  auto roll = [&](Array x, int64_t axis, Extent shift) {
    Extent size = shapeOf(x)[axis];
    return b.concat({b.sliceAxis(x, axis, shift, size - shift),
                     b.sliceAxis(x, axis, 0, shift)},
                    axis);
  };
  Array x = input({m, n, 7, 48}, bf16);
  Array scaled = b.cast(x, f32) * b.broadcast(input({48}), shapeOf(x), 3);
  Array twice = roll(roll(scaled, 1, min(n, 2)), 2, 3);
  check({twice, b.sum(twice, {0, 1, 2}), b.sum(twice, 3),
         roll(x, 0, floorDiv(m, 2)), roll(x, 3, 16), roll(scaled, 3, 5),
         roll(scaled, 3, 20), roll(b.reshape(x, m * n * 336), 0, 8 * m * n)},
        {{{"m", 0}, {"n", 3}}, {{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 9}}});
}

TEST_P(KernelTest, StoredPiecesOfARowAreChosenByAddress) {
  auto piece = [&](int64_t width) { return input({m, n, width}, bf16); };
  Array flat = b.reshape(input({m * n, 32}, bf16), {m, n, 32});
  Array wide = b.concat({-piece(16), piece(64), flat, exp(piece(8)), piece(8),
                         piece(0), piece(32), -piece(96)},
                        2);
  Array odd = b.concat({piece(3), piece(1), piece(7), piece(5)}, 2);
  Array pair = b.concat({piece(64), piece(32)}, 2);
  check({wide, b.sum(b.cast(wide, f32), {0, 1}), b.sum(b.cast(wide, f32), 2),
         pair, b.sum(b.cast(pair * piece(96), f32), {0, 1}),
         b.transpose(wide, {0, 2, 1}), odd, b.sum(b.cast(odd, f32), {0, 1})},
        {{{"m", 0}, {"n", 3}}, {{"m", 1}, {"n", 1}}, {{"m", 9}, {"n", 64}}});
}

TEST_P(KernelTest, ManyNarrowPiecesAreComputedOnce) {
  Array x = input({m, 3});
  SmallVector<Value> pieces = {x};
  for (double scale : {1, 2, 4})
    pieces.append({b.make<SinOp>(x * scale), b.make<CosOp>(x * scale)});
  check({b.pad(b.cast(b.concat(pieces, 1), bf16), {m, 24}, {0, 0})},
        {{{"m", 1}}, {{"m", 77}}});
}

TEST_P(KernelTest, FewLargeSamplesAreSummedInManyParts) {
  check({b.sum(input({m, 70000, 4}), 1)}, {{{"m", 1}}, {{"m", 2}}});
}

TEST_P(KernelTest, PiecesOfOneArrayAreJoined) {
  Array x = input({m, 6, 10, 24});
  auto corner = [&](int64_t y, int64_t z) {
    return b.slice(x, {0, y, z, 0}, {m, 3, 5, 24}, {1, 2, 2, 1});
  };
  auto channels = [&](int64_t row, int64_t start, int64_t size, int64_t step) {
    return b.slice(x, {0, row, 0, start}, {m, 2, 10, size}, {1, 1, 1, step});
  };
  Array merged =
      b.concat({corner(0, 0), corner(1, 0), corner(0, 1), corner(1, 1)}, 3);
  Array scaled =
      merged * b.broadcast(b.sum(merged, 3), shapeOf(merged), {0, 1, 2});
  check({scaled, b.sum(scaled, {0, 1, 2}),
         b.concat({channels(0, 1, 8, 2), channels(3, 0, 8, 2)}, 3),
         b.concat({channels(4, 4, 8, 1), channels(1, 9, 8, 1)}, 1),
         b.concat({channels(0, 0, 8, 1), channels(0, 8, 16, 1)}, 3),
         b.concat({channels(0, 0, 8, 1), channels(0, 0, 8, 3)}, 3),
         b.concat({channels(0, 23, 8, -1), channels(0, 7, 8, -1)}, 3)},
        {{{"m", 0}}, {{"m", 1}}, {{"m", 11}}});
}

TEST_P(KernelTest, WholeRowsAreMovedAndSummed) {
  Values results;
  for (int64_t width : {96, 160, 384}) {
    Array x = input({m, 2, 40, width});
    Array moved = b.cast(b.transpose(x, {0, 2, 1, 3}), bf16);
    // With the rows' own sums, each processor gets a part.
    results.insert(results.end(),
                   {moved, b.sum(b.cast(moved, f32), {0, 1, 2}), b.sum(x, 3)});
  }
  check(results, {{{"m", 1}}, {{"m", 5}}});
}

TEST_P(KernelTest, ARowOfAnyLengthHasTwoVersions) {
  Shape shape = {m, 3, n};
  Array scores = b.cast(input(shape, bf16), f32);
  Array mask = b.broadcast(less(0, input({m, n})), shape, {0, 2});
  Array shifted = b.sliceAxis(input({m, 3, n + 1}), 2, 1, n);
  Array x = where(mask, scores + shifted, -9);
  Array powers = exp(x - b.unreduce(b.reduce(Reduction::Max, x, 2), shape, 2));
  Array total = b.sum(powers, 2);
  std::vector<Sizes> sizes;
  for (int64_t length : {1, 64, 72, 76, 77, 264, 1032})
    sizes.push_back({{"m", 3}, {"n", length}});
  check({total, b.cast(powers / b.unreduce(total, shape, 2), bf16)}, sizes);
}

TEST_P(KernelTest, ABiasOfAnyLengthIsAddedRowByRow) {
  Shape shape = {m, 8, n, n};
  Array x = stored(input(shape, bf16));
  Array wide = b.reshape(input({m, 8, n, 2 * n}, bf16), {m, 8, 2 * n, n});
  Array shifted =
      b.reshape(b.sliceAxis(wide, 2, 1, 2 * n - 1), {m, 8, n, 2 * n - 1});
  check({stored(x + b.broadcast(input({m, n}, bf16), shape, {0, 3})),
         b.sliceAxis(shifted, 3, 0, n)},
        {{{"m", 0}, {"n", 3}}, {{"m", 2}, {"n", 5}}, {{"m", 1}, {"n", 72}}});
}

TEST_P(KernelTest, AShiftedRowCrossesIntoTheNext) {
  Array wide = b.pad(input({m, 8, n, n}, bf16), {m, 8, n, 2 * n - 1},
                     {0, 0, 0, 0}, {1, 1, 1, 1});
  check({b.pad(b.reshape(wide, {m, 8, 2 * n - 1, n}), {m, 8, 2 * n, n},
               {0, 0, 1, 0}, {1, 1, 1, 1})},
        {{{"m", 1}, {"n", 1}}, {{"m", 2}, {"n", 5}}, {{"m", 1}, {"n", 72}}});
}

TEST_P(KernelTest, ScoresOfAnyLengthAreTransposedInPatches) {
  Array x = input({m, 8, n, n}, bf16);
  check({x - b.transpose(x, {0, 1, 3, 2})},
        {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 37}}, {{"m", 1}, {"n", 72}}});
}

TEST_P(KernelTest, NeighboursAreRotatedInVectors) {
  Array x = input({m, n, 2, 48}, bf16);
  auto half = [&](int64_t start) { return b.sliceAxis(x, 3, start, 16, 2); };
  Shape single = {m, n, 2, 16, 1};
  Array turned = b.reshape(
      b.concat({b.reshape(-half(1), single), b.reshape(half(0), single)}, 4),
      {m, n, 2, 32});
  auto spread = [&](Array part, int64_t start) {
    return b.pad(part, shapeOf(x), {0, 0, 0, start}, {1, 1, 1, 2});
  };
  check({b.concat({turned, b.sliceAxis(x, 3, 32, 16)}, 3),
         b.cast(spread(half(0), 1) - spread(half(1), 0), f32)},
        {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 17}}});
}

TEST_P(KernelTest, AFewThreadsShareEachOfManyShortRows) {
  Values results;
  for (int64_t width : {5, 21, 22, 63}) {
    Array x = input({m, n, 3, width});
    Array total = b.reduce(Reduction::LogSumExp, x, 3);
    Array shares = exp(x - b.unreduce(total, shapeOf(x), 3));
    results.insert(results.end(), {shares, b.sum(shares, {0, 1, 2})});
  }
  check(results, {{{"m", 1}, {"n", 1}}, {{"m", 5}, {"n", 11}}});
}

TEST_P(KernelTest, ARowOfNarrowVectorsTakesAtMostAWarp) {
  Values results;
  for (int64_t width : {6, 65, 150, 197, 382, 383}) {
    Array x = input({m, n, 3, width});
    Array total = b.reduce(Reduction::LogSumExp, x, 3);
    results.push_back(x - b.unreduce(total, shapeOf(x), 3));
  }
  check(results, {{{"m", 1}, {"n", 1}}, {{"m", 5}, {"n", 3}}});
}

TEST_P(KernelTest, KnownIndicesAreTurnedRound) {
  // As for doubling a length: two neighbours each, and the edges twice.
  Array near = (b.iota({12, 2}, 0) + b.iota({12, 2}, 1)) / b.extent(2);
  Array clamped = min(near, b.extent(5));
  auto add = [&](Array table, Array index, Bounds bounds = Bounds::Check) {
    Array updates = input({m, 12, 2, 8}, elementTypeOf(table));
    return b.scatter(table, updates, {index}, {0, -1, 3}, {1, 2}, Combiner::Add,
                     bounds);
  };
  Array table = input({m, 6, 8}), longer = input({m, 9, 8});
  check({add(table, clamped), add(b.splatLike(0, table), clamped),
         add(input({m, 6, 8}, bf16), clamped), add(longer, near),
         add(table, near, Bounds::Skip), add(longer, near - b.extent(1)),
         b.take(table, clamped, 1), b.take(table, clamped - b.extent(2), 1)},
        {{{"m", 0}}, {{"m", 3}}});
}

TEST_P(KernelTest, MasksOfWindowsRepeatForEachSample) {
  Shape shape = {4 * m, 3, 5, 5};
  Array masks = b.broadcast(input({4, 5, 5}), {m, 4, 5, 5}, {1, 2, 3});
  masks = b.broadcast(b.reshape(masks, {4 * m, 5, 5}), shape, {0, 2, 3});
  Array own = b.broadcast(input({4 * m}), shape, 0);
  check({b.cast(masks + b.broadcast(input({3, 5, 5}), shape, {1, 2, 3}), bf16),
         masks + own, input({m})},
        {{{"m", 0}}, {{"m", 1}}, {{"m", 7}}});
}

TEST_P(KernelTest, APeriodRepeatsLessAsASizeGrows) {
  Shape shape = {18 - 2 * m, 3, 4};
  Array pairs = b.broadcast(input({2, 4}), {9 - m, 2, 4}, {1, 2});
  check({b.broadcast(b.reshape(pairs, {shape[0], 4}), shape, {0, 2}) +
             b.broadcast(input({3, 4}), shape, {1, 2}),
         input({m})},
        {{{"m", 2}}, {{"m", 9}}});
}

TEST_P(KernelTest, RowsOfAnOddWidthAreSummedAsVectors) {
  check({b.sum(input({64 * m, 3, 49, 49}, bf16), 0),
         b.sum(input({m, 4 * n, 1002}), {0, 1}), input({n})},
        {{{"m", 0}, {"n", 1}}, {{"m", 2}, {"n", 9}}});
}

TEST_P(KernelTest, EachSampleSumsItsOwnColumns) {
  Values results;
  for (int64_t width : {4, 40, 136}) {
    Array x = b.cast(input({m, n, width}, bf16), f32);
    Array scaled = x * b.broadcast(input({m, width}), shapeOf(x), {0, 2});
    results.insert(results.end(),
                   {b.sum(scaled, 1), b.reduce(Reduction::Max, scaled * x, 1)});
  }
  check(results, {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 277}}});
}

TEST_P(KernelTest, ColumnsOfSeveralTypesShareOneKernel) {
  Array x = input({m, 128});
  check({b.sum(x, 0), b.reduce(Reduction::Max, x, 0), b.sum(b.cast(x, f64), 0),
         b.sum(b.cast(less(0, x), i64), 0)},
        {{{"m", 1}}, {{"m", 300}}});
  // And one to finish each.
  EXPECT_EQ(countKernels(), 5U);
}

TEST_P(KernelTest, ASumOverAllSamplesLoadsEachOnesTerms) {
  Array x = b.cast(input({m, 9, 192}, bf16), f32);
  Array term =
      b.broadcast(b.cast(input({m, 192}, bf16), f32), shapeOf(x), {0, 2});
  Array y = b.cast(input({m, 9, 192}, bf16), f32) * term;
  check({b.sum(y, {0, 1}), b.sum(y * x, {0, 1})}, {{{"m", 1}}, {{"m", 200}}});
}

TEST_P(KernelTest, PackedRowsAreSummedOverTheirSamples) {
  Array places = b.reshape(input({m, n}, i64, -3, 9), {m * n});
  Array rows = b.take(input({7, 128}), places, 0, Bounds::Skip);
  check({b.sum(b.reshape(rows, {m, n, 128}), 0)},
        {{{"m", 1}, {"n", 2}}, {{"m", 19}, {"n", 3}}, {{"m", 70}, {"n", 1}}});
}

TEST_P(KernelTest, AThreadAddsUpAnyCountOfParts) {
  Values results;
  for (Reduction kind : {Reduction::Sum, Reduction::Product, Reduction::Max,
                         Reduction::Min, Reduction::LogSumExp})
    results.push_back(b.reduce(
        kind, stored(b.sliceAxis(input({m, 20, 12}), 1, 0, min(n, 20))), 1));
  results.push_back(input({n}));
  check(results,
        {{{"m", 3}, {"n", 1}}, {{"m", 1}, {"n", 8}}, {{"m", 2}, {"n", 19}}});
}

TEST_P(KernelTest, SumsOfPartsShareALaunchWithLoops) {
  Values results = {input({n, 5}) * 2};
  for (Extent parts : Shape{min(m, 132), min(n, 40), 33})
    for (Extent width : Shape{4, 132, 1028}) {
      Array sum = b.sum(input({parts, width}), 0);
      results.push_back(width == 132 ? b.cast(sum, bf16) : sum);
    }
  results.push_back(input({m}));
  check(results,
        {{{"m", 1}, {"n", 0}}, {{"m", 49}, {"n", 7}}, {{"m", 132}, {"n", 40}}});
}

// A warp finds its member among up to 32, 1024 or more in as many rounds.
TEST_P(KernelTest, EachBlockFindsItsMemberOfALargeGroup) {
  Values results;
  for (int64_t member : llvm::seq<int64_t>(1030))
    results.push_back(-input({member % 100 == 7 ? n : 1 + member % 5}));
  check(results, {{{"n", 0}}, {{"n", 2100}}});
}

TEST_P(KernelTest, VeryLongRowsAreSummedAFewAtOnce) {
  check({b.sum(b.cast(input({m, 8200}, bf16), f32), 0)},
        {{{"m", 1}}, {{"m", 17}}, {{"m", 67}}});
}

TEST_P(KernelTest, SeveralVectorsAreLoadedBeforeAnyIsOverwritten) {
  Array x = stored(input({m, n, 300}, bf16));
  check({stored(x * x + 1)}, {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 23}}});
}

TEST_P(KernelTest, WarpsScanPiecesOfALongLine) {
  Array x = stored(input({m, n}, i32, -9, 9)), flat = b.reshape(x, m * n);
  Array special = given({1, INFINITY, 2, -INFINITY, 3}, f32);
  check(
      {b.make<CumSumOp>(x, 1, true), b.make<CumSumOp>(flat, 0, false),
       b.make<CumSumOp>(input({n}, f16, 0, 1), 0, true),
       b.make<CumSumOp>(b.pad(special, {100}, {30}), 0, false)},
      {{{"m", 1}, {"n", 32}}, {{"m", 3}, {"n", 129}}, {{"m", 2}, {"n", 2500}}});
}

// The larger array does not fit a GPU's cache, and takes the sum's other
// version.
TEST_P(KernelTest, ColumnsAreSummedBeyondWhatStaysCached) {
  Array x = stored(input({n, 256}, i64, -9, 9));
  Array sum = b.sum(x, 0);
  check({sum, b.reduce(Reduction::Max, x - b.broadcast(sum, shapeOf(x), 1), 1)},
        {{{"n", 300}}, {{"n", 24601}}});
}
