// Each primitive, on sizes that reach its schedules' edges.

#include "KernelTest.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

template <typename... Ops, typename... Operands>
static void applyAll(std::vector<Value> &results, GraphBuilder &b,
                     Operands... operands) {
  (results.push_back(b.make<Ops>(operands...)), ...);
}

TEST_P(KernelTest, FloatOps) {
  Values results;
  for (Type type : {f32, f64, f16}) {
    Array x = given({0, -0.5, 1.5, 2.5, -3, NAN, INFINITY, 0.3, 4}, type);
    Array y = given({1, NAN, 1.5, -2, 2, 1, 2, 0.7, -0.3}, type);
    applyAll<NegOp, AbsOp, SignOp, ReluOp, ExpOp, LogOp, SqrtOp, TanhOp,
             SigmoidOp, ErfOp, SinOp, CosOp, AtanOp, FloorOp, CeilOp, RoundOp,
             IsNaNOp>(results, b, x);
    applyAll<AddOp, SubOp, MulOp, DivOp, RemOp, PowOp, MaxOp, MinOp, EqualOp,
             LessOp, LessOrEqualOp>(results, b, x, y);
  }
  check(results);
}

TEST_P(KernelTest, IntegerOpsNeverTrap) {
  Values results;
  for (Type type : {i8, ui8, i64}) {
    double least = type == i64 ? -0x1p63 : -128;
    Array x = given({least, least, 7, -7, 100, 0, -1, 5}, type);
    Array y = given({-1, 0, 0, 2, 70, 3, 8, -3}, type);
    applyAll<NegOp, AbsOp, SignOp, ReluOp, NotOp>(results, b, x);
    applyAll<AddOp, SubOp, MulOp, DivOp, RemOp, MaxOp, MinOp, AndOp, OrOp,
             XorOp, ShiftLeftOp, ShiftRightOp, EqualOp, LessOp>(results, b, x,
                                                                y);
  }
  check(results);
}

TEST_P(KernelTest, Casts) {
  Values results;
  for (Type from : {i1, ui8, i32, bf16, f64}) {
    Array x = input({n}, from, 0, 3);
    for (Type to : {i1, i8, ui64, f16, bf16, f32})
      results.push_back(b.cast(x, to));
  }
  check(results, {{{"n", 1}}, {{"n", 37}}});
}

TEST_P(KernelTest, ViewsOfRunTimeShapes) {
  Array x = input({m, n, 6}), row = input({n});
  Array turned = b.transpose(x, {2, 0, 1});
  check(
      {turned + b.broadcast(row, shapeOf(turned), 2),
       b.transpose(b.reshape(turned, {3, n, 2 * m}), {1, 2, 0}),
       b.slice(x, {m - 1, 0, 5}, {m, n - 1, 3}, {-1, 1, -2}),
       b.pad(x, {m + 1, 2 * n + 1, 9}, {1, 1, 2}, {1, 2, 1}, b.scalar(7, f32)),
       b.pad(row, {n + 2}, {n}, {-1}),
       b.concat({x, exp(x), b.sliceAxis(x, 1, 1, n - 1)}, 1),
       b.concat({row, input({3}), -row}, 0),
       b.iota({m, n}, 1) * b.splatExtent(m + n, typeOf(b.iota({m, n}, 0))),
       b.extents({m, 3, m * n})},
      {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 5}}, {{"m", 7}, {"n", 67}}});
}

TEST_P(KernelTest, VectorsThatStraddlePieces) {
  Array x = input({m, 75}, bf16), y = input({m, 85}, bf16);
  check({b.concat({x, y}, 1), b.pad(x, {m, 96}, {0, 3}),
         b.sliceAxis(b.reshape(b.concat({y, x}, 1), {m * 5, 32}), 1, 8, 16),
         b.transpose(b.reshape(input({m, 24, 40}), {m, 40, 24}), {0, 2, 1})},
        {{{"m", 1}}, {{"m", 9}}});
}

TEST_P(KernelTest, ConcatOfManyArrays) {
  SmallVector<Value> pieces;
  for (int64_t i = 0; i < 70; ++i)
    pieces.push_back(input({i % 3}));
  check({b.concat(pieces, 0)});
}

TEST_P(KernelTest, Gathers) {
  Array table = input({11, 16}), rows = input({m, n}, i64, -11, 11);
  Array wild = input({m, n}, i64, -3, 14), columns = input({11, n}, i64, 0, 16);
  check(
      {b.take(table, rows, 0), b.take(exp(table), wild, 0, Bounds::Skip),
       b.take(table, wild, 1, Bounds::Skip), b.takeAlong(table, columns, 1),
       b.gather(table, {rows, rows}, {-1, -1}, {0, 1}),
       b.take(b.sliceAxis(input({m, 8}), 0, 0, m - 1), wild, 0, Bounds::Skip)},
      {{{"m", 1}, {"n", 2}}, {{"m", 5}, {"n", 19}}});
}

TEST_P(KernelTest, AnIndexOutOfRangeIsAnError) {
  b.setLoc(NameLoc::get(b.getStringAttr("lookup")));
  compile({b.take(input({4, 8}), given({0, 4, 1}, i64), 0)});
  EXPECT_NE(call().status().message().find("lookup"), std::string::npos);
}

TEST_P(KernelTest, Scatters) {
  Values results;
  Array index = input({n}, i64, -2, 9);
  for (Type type : {f32, bf16, i8}) {
    Array table = input({7, 130}, type), updates = input({n, 130}, type);
    for (Combiner combiner : {Combiner::Add, Combiner::Max})
      results.push_back(
          b.scatter(table, updates, index, {-1, 1}, 0, combiner, Bounds::Skip));
  }
  Array order = b.make<ArgSortOp>(typeOf(index), index, 0, false);
  results.push_back(b.scatter(input({3, n}), input({3, n}), order, {0, -1}, 1,
                              Combiner::Assign));
  results.push_back(
      b.scatter(input({9}, f64), input({n}, f64), index, -1, 0, Combiner::Mul));
  check(results, {{{"n", 1}}, {{"n", 23}}});
}

TEST_P(KernelTest, RowsAreAddedAsVectorsWhereTheyAlign) {
  Array index = input({n}, i64, -2, 9);
  auto add = [&](const Shape &table, Array updates, const Axes &inputAxes,
                 int64_t indexAxis) -> Value {
    return b.scatter(input(table), updates, index, inputAxes, indexAxis,
                     Combiner::Add, Bounds::Skip);
  };
  check({add({7, 128}, input({n, 128}), {-1, 1}, 0),
         add({7, 3, 4}, b.cast(input({n, 3, 4}, bf16), f32), {-1, 1, 2}, 0),
         add({3, 7, 8}, input({3, n, 8}), {0, -1, 2}, 1),
         add({7, 8}, b.broadcast(input({n}), {n, 8}, 0), {-1, 1}, 0),
         add({7, 8}, b.transpose(input({8, n}), {1, 0}), {-1, 1}, 0),
         add({7, 8}, input({8, n}), {-1, 0}, 1),
         add({8, 7}, input({n, 8}), {1, -1}, 0),
         add({7, m}, input({n, m}), {-1, 1}, 0)},
        {{{"m", 4}, {"n", 0}}, {{"m", 6}, {"n", 1}}, {{"m", 8}, {"n", 23}}});
}

TEST_P(KernelTest, EachRowAddsIntoItsOwnBins) {
  Values results;
  for (int64_t bins : {1, 7, 50, 1024})
    for (Type type : {f32, bf16}) {
      Array index = input({n, n}, i64, -2, static_cast<double>(bins + 2));
      Array updates = input({m, n, n}, type);
      auto add = [&](Array table, Array terms) {
        results.push_back(b.scatter(table, terms, index, {0, 1, -1}, {1, 2},
                                    Combiner::Add, Bounds::Skip));
      };
      add(input({m, n, bins}, type), updates);
      add(b.splat(0, ArrayType::get({m, n, bins}, type)),
          b.transpose(updates, {0, 2, 1}));
    }
  check(results,
        {{{"m", 0}, {"n", 2}}, {{"m", 3}, {"n", 5}}, {{"m", 1}, {"n", 139}}});
}

TEST_P(KernelTest, ANarrowedIndexStaysOutOfRange) {
  Array index = input({n, n}, i64, -3, 3) * 65536 + input({n, n}, i64, -12, 12);
  auto lookUp = [&](Array at, Bounds bounds) -> Value {
    return b.gather(input({m, n, 9}), at, {0, 1, -1}, {1, 2}, bounds);
  };
  check({lookUp(index, Bounds::Skip),
         lookUp(input({n, n}, i64, -9, 9), Bounds::Check)},
        {{{"m", 2}, {"n", 21}}});
}

TEST_P(KernelTest, ABinOutOfRangeIsAnError) {
  b.setLoc(NameLoc::get(b.getStringAttr("histogram")));
  Array index = input({m, n, 40}, i64, 0, 12);
  compile({b.scatter(input({m, n, 9}), input({m, n, 40}), index, {0, 1, -1},
                     {0, 1, 2}, Combiner::Add)});
  EXPECT_NE(call({{"m", 2}, {"n", 3}}).status().message().find("histogram"),
            std::string::npos);
}

TEST_P(KernelTest, ManyUpdatesOfAFewElements) {
  check({b.scatter(input({3, 2}), input({m, n, 2}, f32, 0, 1),
                   input({m, n}, i64, -3, 3), {-1, 2}, {0, 1}, Combiner::Add)},
        {{{"m", 1}, {"n", 1}}, {{"m", 30}, {"n", 31}}});
}

TEST_P(KernelTest, SumsOverAllSetsOfAxes) {
  Array x = input({m, 5, n}, f32, -1, 2), y = input({40, m, 24}, bf16, -1, 2);
  Values results;
  for (const Axes &axes :
       {Axes{0}, {1}, {2}, {0, 1}, {0, 2}, {1, 2}, {0, 1, 2}})
    results.insert(results.end(), {b.sum(x, axes), b.sum(y, axes)});
  check(results,
        {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 45}}, {{"m", 70}, {"n", 67}}});
}

TEST_P(KernelTest, ASumOfColumnsComputesEachRowsFactor) {
  Array x = input({m, n}, f32, -1, 2), factor = 1 - input({m}, f32, -1, 2);
  check({b.sum(x * b.unreduce(factor, shapeOf(x), 1), 0)},
        {{{"m", 18}, {"n", 2}}, {{"m", 700}, {"n", 67}}});
}

TEST_P(KernelTest, ReductionsOfEachKindAndType) {
  Values results;
  auto reduce = [&](Reduction kind, Array x) {
    for (const Axes &axes : {Axes{0}, {1}, {0, 1}})
      results.push_back(b.reduce(kind, x, axes));
  };
  reduce(Reduction::Max, input({m, 40}, i8, -100, -1));
  reduce(Reduction::Min, input({m, 40}, i1, 0.99, 2));
  reduce(Reduction::Sum, input({m, 40}, i64, -0x1p40, 0x1p40));
  reduce(Reduction::Product, input({m, 40}, f64, 0.9, 1.1));
  reduce(Reduction::LogSumExp, input({m, 40}, f32, -100, 100));
  check(results, {{{"m", 1}}, {{"m", 50}}});
}

TEST_P(KernelTest, ReductionsOfSpecialValues) {
  std::vector<double> elements(4 * 9, -INFINITY);
  elements[9 + 2] = 3;
  elements[18 + 8] = INFINITY;
  elements[27 + 4] = NAN;
  Array x = b.reshape(given(elements, f32), {4, 9});
  check({b.reduce(Reduction::LogSumExp, x, 1), b.reduce(Reduction::Max, x, 1),
         b.reduce(Reduction::Min, x, 1)});
}

TEST_P(KernelTest, EmptyArrays) {
  Array x = b.sliceAxis(input({m, 16}), 0, 0, m - 1), none = input({0, 3});
  check({b.sum(x, 0), b.sum(x, 1), b.sumAll(x), exp(x),
         b.reduce(Reduction::Max, b.transpose(x, {1, 0}), 1),
         b.make<CumSumOp>(x, 0, false), b.sum(none, 0), b.sum(none, 1),
         b.pad(none, {2, 3}, {1, 0}), b.pad(x, {m, 16}, {1, 0})},
        {{{"m", 1}}, {{"m", 2}}});
}

TEST_P(KernelTest, ScansAndSorts) {
  Array x = input({m, n}, i64, -5, 5), y = input({m, n, 2});
  Array special = given({2, NAN, -INFINITY, 2, NAN, 0, -1}, f32);
  auto sort = [&](Array keys, int64_t axis, bool descending) {
    return b.make<ArgSortOp>(typeOf(keys).withElementType(i64), keys, axis,
                             descending);
  };
  check({b.make<CumSumOp>(x, 0, true), b.make<CumSumOp>(x, 1, false),
         b.make<CumSumOp>(y, 1, true),
         b.make<CumSumOp>(b.reshape(x, m * n), 0, false), sort(x, 1, true),
         sort(y, 0, false), sort(special, 0, false), sort(special, 0, true)},
        {{{"m", 1}, {"n", 1}}, {{"m", 7}, {"n", 5}}, {{"m", 2}, {"n", 600}}});
}

TEST_P(KernelTest, AFewLongLinesAreMerged) {
  auto sort = [&](Array keys, int64_t axis, bool descending) {
    return b.make<ArgSortOp>(typeOf(keys).withElementType(i64), keys, axis,
                             descending);
  };
  Array special = given({2, NAN, -INFINITY, INFINITY, -0., 0, FLT_MAX}, f32);
  Array mixed = b.take(special, input({4500}, i64, 0, 7), 0);
  Array flags = less(input({4097}), 0);
  check({sort(mixed, 0, false), sort(mixed, 0, true), sort(flags, 0, true),
         sort(input({4096, 2}, ui8, 0, 255), 0, false),
         sort(b.reshape(input({m, n}, i64, -40, 40), m * n), 0, false)},
        {{{"m", 1}, {"n", 1}}, {{"m", 3}, {"n", 701}}});
}

TEST_P(KernelTest, OneUpdateOfEachRowIsSelected) {
  auto place = [&](double fill, Array index, const Axes &indexAxes,
                   Combiner combiner, Bounds bounds) -> Value {
    Array table = b.splat(fill, ArrayType::get({m, 3, n}, f32));
    return b.scatter(table, input({m, 3, 1}), index, {0, 1, -1}, indexAxes,
                     combiner, bounds) *
           input({m, 3, n});
  };
  check({place(0.5, input({m, 3, 1}, i64, -5, 5), {0, 1, 2}, Combiner::Add,
               Bounds::Check),
         place(2, input({3, 1}, i64, -9, 60), {1, 2}, Combiner::Assign,
               Bounds::Skip)},
        {{{"m", 1}, {"n", 5}}, {{"m", 9}, {"n", 37}}});
}

TEST_P(KernelTest, ProductsThatNoLibraryTakes) {
  check({b.matmul(input({m, 3, n}, i32), {0, 1, 2}, input({n, 8}, i32), {2, 3},
                  {0, 1, 3}),
         b.matmul(input({m, 3, n}, f64), {0, 1, 2}, input({n, m, 3}, f64),
                  {2, 0, 1}, {0})},
        {{{"m", 2}, {"n", 1}}, {{"m", 5}, {"n", 13}}});
}

TEST_P(KernelTest, AMaskIsTheSameInEveryKernel) {
  auto draw = [&](int64_t stream) {
    return b.make<RandomMaskOp>(ArrayType::get({500, 24}, i1), 0.25, stream);
  };
  Array turned = stored(b.cast(b.transpose(draw(3), {1, 0}), f32));
  compile({b.cast(draw(3), f32), b.transpose(turned, {1, 0}), draw(4),
           b.make<RandomUniformOp>(ArrayType::get({12000}, f32), 5),
           b.sliceAxis(b.reshape(draw(3), Extent(12000)), 0, 5, 11995)});
  NamedTensors first = *call(), second = *call();
  std::vector<double> mask = getNumbers(first["y0"]);
  auto getMean = [](const std::vector<double> &numbers) {
    return std::reduce(numbers.begin(), numbers.end()) / numbers.size();
  };
  EXPECT_NEAR(getMean(mask), 0.75, 0.02);
  EXPECT_EQ(mask, getNumbers(first["y1"]));
  EXPECT_EQ(std::vector(mask.begin() + 5, mask.end()), getNumbers(first["y4"]));
  EXPECT_NE(mask, getNumbers(first["y2"]));
  EXPECT_NE(mask, getNumbers(second["y0"]));
  EXPECT_NEAR(getMean(getNumbers(first["y3"])), 0.5, 0.02);
}

TEST_P(KernelTest, MasksComeFromPhilox) {
  // Random123's known answer for a zero counter and key is 6627e8d5 e169c58d
  // bc57ac4c 9b00dbd8, and the low half of each word comes first.
  compile({b.make<RandomMaskOp>(ArrayType::get({8}, i1), 0xc000 / 65536.0, 0)});
  EXPECT_EQ(getNumbers(call()->at("y0")),
            (std::vector<double>{1, 0, 1, 1, 0, 0, 1, 0}));
}
