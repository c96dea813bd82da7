// Each device's matrix products against the reference loops.

#include "LibraryCalls.h"

#include "headwater/Runtime/KernelAbi.h"

using namespace headwater;
using namespace headwater::test;
using testing::HasSubstr;

namespace {
enum class Addend { None, Apart, InPlace };
enum class Gelu { None, Given, Slope, SlopeAndSums };

struct Case {
  int64_t batch = 1, m = 24, n = 40, k = 16;
  DType operandType = DType::F32, resultType = DType::F32;
  /// Which of lhs, rhs and result are column-major, as bits from the lowest.
  int transposed = 0;
  /// Unused elements before each matrix, and after each of its rows.
  int64_t padding = 0;
  bool broadcastLhs = false, broadcastRhs = false, bias = false;
  Addend addend = Addend::None;
  float scale = 1;
  Gelu gelu = Gelu::None;
  bool exactGelu = false;
};

class MatmulTest : public testing::TestWithParam<Target> {
protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }

  /// Checks a case with every combination of types.
  void check(Case c) {
    for (auto types : {std::pair(DType::F32, DType::F32),
                       {DType::BF16, DType::BF16},
                       {DType::BF16, DType::F32},
                       {DType::F16, DType::F16},
                       {DType::F16, DType::F32}}) {
      std::tie(c.operandType, c.resultType) = types;
      SCOPED_TRACE(testing::Message() << getName(c.operandType) << " to "
                                      << getName(c.resultType));
      LibraryCalls calls(GetParam());
      calls.add(describe(calls, c));
      // A GPU's tanh has 11 bits.
      float wide = c.gelu != Gelu::None ? 1e-3 : 1e-5;
      calls.expectSameAsReference(c.resultType == DType::F32 ? wide : 1e-2);
    }
  }

  static BoundMatmul describe(LibraryCalls &calls, const Case &c) {
    auto matrix = [&](const std::string &name, DType dtype, int64_t rows,
                      int64_t columns, bool transposed, bool isSet = true) {
      int64_t leading = (transposed ? rows : columns) + c.padding;
      int64_t size = leading * (transposed ? columns : rows);
      DevicePointer address =
          (calls.*(isSet ? &LibraryCalls::random : &LibraryCalls::unset))(
              name, dtype, c.batch * size + c.padding);
      return BoundView{
          address + c.padding * getByteWidth(dtype),
          {size, transposed ? 1 : leading, transposed ? leading : 1}};
    };
    BoundMatmul op{c.batch,
                   c.m,
                   c.n,
                   c.k,
                   c.operandType,
                   c.resultType,
                   matrix("lhs", c.operandType, c.m, c.k, c.transposed & 1),
                   matrix("rhs", c.operandType, c.k, c.n, c.transposed & 2),
                   matrix("result", c.resultType, c.m, c.n, c.transposed & 4,
                          c.addend == Addend::InPlace),
                   c.scale};
    op.lhs.strides[0] *= !c.broadcastLhs;
    op.rhs.strides[0] *= !c.broadcastRhs;
    if (c.bias)
      op.bias = calls.random("bias", c.resultType, c.n + c.padding) +
                c.padding * getByteWidth(c.resultType);
    if (c.addend == Addend::InPlace)
      op.addend = op.result.address;
    if (c.addend == Addend::Apart)
      op.addend =
          matrix("addend", c.resultType, c.m, c.n, c.transposed & 4).address;
    op.exactGelu = c.exactGelu;
    if (c.gelu == Gelu::Given)
      op.gelu = calls.unset("gelu", c.resultType, c.batch * c.m * c.n);
    else if (c.gelu != Gelu::None)
      op.slopeAt = calls.random("input", c.resultType, c.batch * c.m * c.n);
    if (c.gelu == Gelu::SlopeAndSums)
      op.columnSums = calls.unset(
          "sums", DType::F32, ((c.batch * c.m - 1) / kSummedRows + 1) * c.n);
    return op;
  }
};

/// The products that Hopper leaves to the runtime's own kernels.
class GeluProductTest : public MatmulTest {
protected:
  void SetUp() override {
    if (!hasHopper())
      GTEST_SKIP() << "the GPU is not a Hopper";
  }

  void checkFused(Case c, DType dtype = DType::BF16) {
    c.operandType = c.resultType = dtype;
    LibraryCalls calls(GetParam());
    calls.add(describe(calls, c));
    EXPECT_THAT(calls.getProfileNames(), HasSubstr("fused"));
    calls.expectSameAsReference(dtype == DType::BF16 ? 1e-2 : 2e-3);
  }
};
} // namespace

TEST(ReferenceMatmulTest, ComputesTheSchemasFormula) {
  Tensor lhs = floats({1, 2, 3, 4}), rhs = floats({5, 6, 7, 8});
  Tensor bias = floats({100, 200}), result = floats({1, 2, 3, 4});
  runReference(BoundMatmul{.m = 2,
                           .n = 2,
                           .k = 2,
                           .lhs = {getAddress(lhs), {0, 2, 1}},
                           .rhs = {getAddress(rhs), {0, 2, 1}},
                           .result = {getAddress(result), {0, 2, 1}},
                           .scale = 2,
                           .bias = getAddress(bias),
                           .addend = getAddress(result)});
  EXPECT_THAT(toVector(result), testing::ElementsAre(139, 246, 189, 304));
}

/// The values are PyTorch's, in float64.
TEST(ReferenceMatmulTest, KnowsBothGelusAndTheirSlopes) {
  auto compute = [](bool isExact, bool isSlope) {
    Tensor inputs = floats({-1.5, 0.75}), ones = floats({1, 1});
    Tensor result = floats({0, 0}), gelu = floats({0, 0});
    runReference(
        BoundMatmul{.m = 1,
                    .n = 2,
                    .k = 1,
                    .lhs = {getAddress(ones), {0, 1, 1}},
                    .rhs = {getAddress(isSlope ? ones : inputs), {0, 2, 1}},
                    .result = {getAddress(result), {0, 2, 1}},
                    .gelu = isSlope ? 0 : getAddress(gelu),
                    .slopeAt = isSlope ? getAddress(inputs) : 0,
                    .exactGelu = isExact});
    return toVector(isSlope ? result : gelu);
  };
  auto areNear = [](float first, float second) {
    return testing::Pointwise(testing::FloatNear(1e-6), {first, second});
  };
  EXPECT_THAT(compute(true, false), areNear(-0.1002108, 0.5800295));
  EXPECT_THAT(compute(true, true), areNear(-0.1274692, 0.9992257));
  EXPECT_THAT(compute(false, false), areNear(-0.1004284, 0.5799606));
  EXPECT_THAT(compute(false, true), areNear(-0.1277108, 0.9989383));
}

TEST_P(MatmulTest, TakesEveryOrderOfEveryOperand) {
  for (int transposed = 0; transposed < 8; ++transposed) {
    SCOPED_TRACE(transposed);
    check({.transposed = transposed});
    check({.batch = 3, .transposed = transposed, .padding = 8, .bias = true});
  }
}

TEST_P(MatmulTest, TakesOddSizesAndUnalignedRows) {
  check({.m = 13, .n = 7, .k = 5, .bias = true});
  check({.batch = 2, .padding = 3, .bias = true, .addend = Addend::Apart});
}

/// A CPU may have another routine for these.
TEST_P(MatmulTest, TakesLargeProductsOfFloat32) {
  for (Case c : {Case{.bias = true, .scale = -0.5},
                 Case{.transposed = 1, .padding = 3, .addend = Addend::Apart},
                 Case{.transposed = 2, .bias = true, .addend = Addend::InPlace},
                 Case{.transposed = 7}}) {
    c.m = 1100;
    c.n = 2048;
    c.k = 120;
    LibraryCalls calls(GetParam());
    calls.add(describe(calls, c));
    calls.expectSameAsReference(1e-5);
  }
}

TEST_P(MatmulTest, TakesVectors) {
  for (int transposed = 0; transposed < 8; ++transposed) {
    for (int64_t padding : {0, 2}) {
      SCOPED_TRACE(testing::Message() << transposed << " " << padding);
      check(
          {.m = 1, .transposed = transposed, .padding = padding, .bias = true});
      check(
          {.n = 1, .transposed = transposed, .padding = padding, .bias = true});
      check({.k = 1, .transposed = transposed, .padding = padding});
    }
  }
  check({.batch = 2, .m = 1, .n = 1, .k = 1, .bias = true});
}

TEST_P(MatmulTest, ScalesOnlyTheProduct) {
  for (Addend addend : {Addend::None, Addend::Apart, Addend::InPlace}) {
    for (bool bias : {false, true}) {
      check({.bias = bias, .addend = addend, .scale = -0.5});
      check({.batch = 2, .bias = bias, .addend = addend});
      check({.transposed = 4, .bias = bias, .addend = addend});
    }
  }
}

TEST_P(MatmulTest, GivesItsResultsGeluToo) {
  constexpr Gelu gelu = Gelu::Given;
  for (bool bias : {false, true}) {
    check({.bias = bias, .gelu = gelu});
    check({.bias = bias, .gelu = gelu, .exactGelu = true});
    check({.m = 1, .transposed = 2, .bias = bias, .gelu = gelu});
    check({.batch = 2, .n = 13, .bias = bias, .gelu = gelu});
    check({.k = 0, .bias = bias, .gelu = gelu});
  }
}

TEST_P(MatmulTest, AppliesAGelusSlopeAndSumsTheColumns) {
  for (Gelu gelu : {Gelu::Slope, Gelu::SlopeAndSums}) {
    check({.gelu = gelu});
    check({.m = 2 * kSummedRows + 5, .gelu = gelu, .exactGelu = true});
    check({.batch = 3, .m = 100, .n = 13, .bias = true, .gelu = gelu});
    check({.k = 0, .gelu = gelu});
  }
}

TEST_P(MatmulTest, RefusesColumnSumsThatLeaveTheirBuffer) {
  LibraryCalls calls(GetParam());
  BoundMatmul op = describe(calls, {.m = kSummedRows + 1, .gelu = Gelu::Slope});
  op.columnSums = calls.unset("sums", DType::F32, 2 * op.n - 1);
  calls.add(op);
  EXPECT_THAT(errorOf(calls.open()->call(kRunEntry, {})),
              HasSubstr("an operand reaches outside its buffer"));
}

TEST_P(MatmulTest, BroadcastsOperandsOverTheBatch) {
  check({.batch = 3, .broadcastLhs = true});
  check({.batch = 3, .broadcastRhs = true, .bias = true});
  check({.batch = 3, .broadcastLhs = true, .broadcastRhs = true});
}

TEST_P(MatmulTest, TakesMoreBatchesThanAGridHasRows) {
  check({.batch = 70000, .m = 1, .n = 2, .k = 2});
}

TEST_P(MatmulTest, SumsNothingToZero) {
  check({.k = 0});
  check({.batch = 2, .k = 0, .bias = true, .addend = Addend::Apart});
}

TEST_P(MatmulTest, SkipsAnEmptyResult) {
  check({.batch = 0});
  check({.m = 0});
  check({.n = 0, .bias = true});
}

TEST_P(MatmulTest, RefusesAViewThatLeavesItsBuffer) {
  LibraryCalls calls(GetParam());
  BoundMatmul op = describe(calls, {});
  ++op.rhs.strides[1];
  calls.add(op);
  EXPECT_THAT(errorOf(calls.open()->call(kRunEntry, {})),
              HasSubstr("'/matmul': an operand reaches outside its buffer"));
}

TEST_P(MatmulTest, NamesItsLibraryAndCostInAProfile) {
  LibraryCalls calls(GetParam());
  calls.add(describe(calls, {}));
  auto timings = unwrap(calls.open()->profile(kRunEntry, {}));
  ASSERT_EQ(timings.size(), 1);
  EXPECT_THAT(timings[0].name,
              HasSubstr(GetParam() == Target::Cuda ? "cuBLASLt" : "oneDNN"));
  EXPECT_EQ(timings[0].flops, 2 * 24 * 40 * 16);
  EXPECT_EQ(timings[0].bytes, 4 * (24 * 16 + 16 * 40 + 24 * 40));
}

/// The product is large enough to be tuned, between two segments, and adds to a
/// result that the second segment fills from what the first one left.
TEST_P(MatmulTest, TuningLeavesLiveValuesAlone) {
  constexpr int64_t kSize = 1024;
  TestProgram p(GetParam());
  ExtentId size = p.constant(kSize), all = p.constant(kSize * kSize);
  ExtentId zero = p.constant(0), one = p.constant(1);
  BufferId x = p.input("x", {all}), y = p.output("y", {all});
  BufferId kept = p.temporary({all}), flag = p.temporary({}, DType::Bool);
  p.launch("scale", all, {x, kept, p.constant(3)});
  p.launch("countPositive", one, {x, zero, p.temporary({}, DType::I64), flag});
  p.guard(flag, "always true");
  p.launch("scale", all, {kept, y, one});

  auto view = [&](BufferId buffer) {
    auto view = std::make_unique<format::ViewT>();
    view->address = p.address(buffer);
    view->strides = {getIndex(zero), getIndex(size), getIndex(one)};
    return view;
  };
  format::MatmulT matmul;
  matmul.batch = getIndex(one);
  matmul.m = matmul.n = matmul.k = getIndex(size);
  matmul.lhs = view(x);
  matmul.rhs = view(x);
  matmul.result = view(y);
  matmul.addend = p.address(y);
  p.add(std::move(matmul));

  Tensor twos = floats(std::vector<float>(kSize * kSize, 2));
  Tensor result = unwrap(p.open()->call(kRunEntry, {{"x", twos}}))["y"];
  EXPECT_EQ(std::ranges::count(result.getElements<float>(), 4 * kSize + 6),
            kSize * kSize);
}

TEST_P(GeluProductTest, TakesEveryFormTypeAndOrder) {
  for (int form = 0; form < 16; ++form) {
    SCOPED_TRACE(form);
    bool isSlope = form & 1, isExact = form & 4;
    // Only a large product keeps a gelu with tanh from cuBLASLt.
    checkFused({.m = isSlope || isExact ? 300 : 2100,
                .n = 1000,
                .k = 24,
                .transposed = form & 2,
                .bias = !isSlope,
                .gelu = isSlope ? Gelu::SlopeAndSums : Gelu::Given,
                .exactGelu = isExact},
               form & 8 ? DType::F16 : DType::BF16);
  }
}

TEST_P(GeluProductTest, GivesEachGroupSeveralPatches) {
  for (Gelu gelu : {Gelu::Given, Gelu::SlopeAndSums})
    checkFused({.m = 7001, .n = 2056, .k = 72, .gelu = gelu});
}

TEST_P(GeluProductTest, TakesMoreStepsThanItHasStages) {
  for (int transposed : {0, 2})
    checkFused({.m = 1100,
                .n = 1928,
                .k = 328,
                .transposed = transposed,
                .gelu = transposed ? Gelu::Given : Gelu::Slope});
}

TEST_P(GeluProductTest, TakesSeveralBandsOfColumns) {
  checkFused({.m = 400, .n = 9000, .k = 8, .gelu = Gelu::SlopeAndSums});
  checkFused({.m = 3, .n = 700'008, .k = 8, .bias = true, .gelu = Gelu::Given});
}

TEST_P(GeluProductTest, TakesRowsNarrowerThanATile) {
  checkFused({.m = 270'000, .n = 8, .k = 8, .gelu = Gelu::SlopeAndSums});
}

INSTANTIATE_TEST_SUITE_P(, GeluProductTest, testing::Values(Target::Cuda),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, MatmulTest, allDevices(),
                         testing::PrintToStringParamName());
