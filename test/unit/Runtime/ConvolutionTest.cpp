// Each device's convolutions against the reference loops.

#include "LibraryCalls.h"

using namespace headwater;
using namespace headwater::test;
using testing::ElementsAre;
using testing::HasSubstr;
using enum ConvolutionGeometry::Part;

namespace {
struct Axis {
  int64_t input = 9, kernel = 3, output = 9;
  int64_t stride = 1, dilation = 1, pad = 1;
};

struct Case {
  std::vector<Axis> axes = {{}, {}};
  int64_t batch = 2, inputs = 8, outputs = 16, groups = 1;
  bool channelsLast = true;
  /// Unused elements after each run of adjacent ones.
  int64_t gap = 0;
};

class ConvolutionTest : public testing::TestWithParam<Target> {
protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }

  /// Checks each part of a case, in each type.
  void check(const Case &c, std::initializer_list<DType> types = {
                                DType::F32, DType::BF16, DType::F16}) {
    for (DType dtype : types) {
      for (auto part : {Input, Kernel, Output}) {
        SCOPED_TRACE(testing::Message()
                     << getName(dtype) << ", part " << int{part});
        LibraryCalls calls(GetParam());
        calls.add(describe(calls, c, dtype, part));
        calls.expectSameAsReference(dtype == DType::F32 ? 1e-5 : 1e-2);
      }
    }
  }

  static BoundConvolution describe(LibraryCalls &calls, const Case &c,
                                   DType dtype, BoundConvolution::Part result) {
    BoundConvolution op;
    op.dtype = dtype;
    op.result = result;
    op.groups = c.groups;
    op.spatialAxes = static_cast<int>(c.axes.size());
    auto &[input, kernel, output] = op.arrays;
    input.sizes[0] = output.sizes[0] = c.batch;
    input.sizes[1] = c.inputs;
    kernel.sizes[0] = output.sizes[1] = c.outputs;
    kernel.sizes[1] = c.inputs / c.groups;
    for (int i = 0; i < op.spatialAxes; ++i) {
      input.sizes[i + 2] = c.axes[i].input;
      kernel.sizes[i + 2] = c.axes[i].kernel;
      output.sizes[i + 2] = c.axes[i].output;
      op.strides[i] = c.axes[i].stride;
      op.dilations[i] = c.axes[i].dilation;
      op.pads[i] = c.axes[i].pad;
    }
    for (int part : {Input, Kernel, Output}) {
      ConvolutionArray &array = op.arrays[part];
      int64_t size = 1, gap = c.gap;
      for (int axis : c.channelsLast ? std::array{1, 4, 3, 2, 0}
                                     : std::array{4, 3, 2, 1, 0}) {
        array.strides[axis] = size;
        size = size * array.sizes[axis] + std::exchange(gap, 0);
      }
      std::string name = std::to_string(part);
      array.address = part == result ? calls.unset(name, dtype, size + 1)
                                     : calls.random(name, dtype, size + 1);
    }
    return op;
  }
};
} // namespace

TEST(ReferenceConvolutionTest, ComputesTheSchemasFormula) {
  auto run = [](BoundConvolution::Part result) {
    Tensor tensors[] = {floats({1, 2, 3, 4}), floats({10, 1}), floats({5, 7})};
    BoundConvolution op;
    op.result = result;
    op.spatialAxes = 1;
    op.strides[0] = 2;
    op.pads[0] = 1;
    for (int part : {Input, Kernel, Output})
      op.arrays[part] = {getAddress(tensors[part]),
                         {1, 1, tensors[part].getNumElements(), 1, 1},
                         {0, 0, 1}};
    runReference(op);
    return toVector(tensors[result]);
  };
  EXPECT_THAT(run(Output), ElementsAre(1, 23));
  EXPECT_THAT(run(Input), ElementsAre(5, 70, 7, 0));
  EXPECT_THAT(run(Kernel), ElementsAre(14, 26));
}

TEST_P(ConvolutionTest, TakesOneToThreeAxes) {
  check({.axes = {{}}});
  check({});
  check({.axes = {{.input = 4, .output = 4}, {}, {3, 1, 3, 1, 1, 0}}});
}

TEST_P(ConvolutionTest, TakesStridesDilationsAndUnevenPads) {
  check({.axes = {{10, 3, 5, 2, 1, 1}, {11, 2, 3, 3, 2, 0}}});
  check({.axes = {{8, 3, 4, 2, 1, 0}, {8, 4, 8, 1, 1, 1}}});
}

TEST_P(ConvolutionTest, TakesGroupsAndOddChannels) {
  check({.inputs = 6, .outputs = 9, .groups = 3});
  check({.inputs = 8, .outputs = 8, .groups = 8});
  check({.batch = 1, .inputs = 1, .outputs = 1});
}

TEST_P(ConvolutionTest, TakesAnyLayout) {
  check({.channelsLast = false});
  check({.gap = 3});
}

TEST_P(ConvolutionTest, TakesWhatLibrariesRefuse) {
  check({.axes = {{.output = 4}}});
  check({.axes = {{.output = 6, .pad = -1}}});
  check({.batch = 0});
  check({.inputs = 0});
}

TEST_P(ConvolutionTest, TheProfileNamesTheLibrary) {
  Axis axis = {.input = 14, .output = 14};
  for (auto part : {Input, Kernel, Output}) {
    LibraryCalls calls(GetParam());
    calls.add(describe(calls, {{axis, axis}, 8, 64, 64}, DType::BF16, part));
    EXPECT_THAT(calls.getProfileNames(),
                HasSubstr(GetParam() == Target::Cuda ? "cuDNN" : "oneDNN"));
  }
}

TEST_P(ConvolutionTest, DepthwiseTakesAnySizesAndPads) {
  if (GetParam() != Target::Cuda)
    GTEST_SKIP() << "they are the GPU's kernels";
  std::mt19937 generator(1);
  auto draw = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(generator() % (most - least + 1));
  };
  auto checkDepthwise = [&](const std::vector<Axis> &axes, int64_t batch,
                            int64_t channels) {
    Case c = {axes, batch, channels, channels, channels};
    c.gap = 4 * draw(0, 1);
    DType dtype = batch % 2 ? DType::F16 : DType::BF16;
    for (auto part : {Input, Kernel, Output}) {
      if (part == Input && axes[0].stride == 1)
        continue;
      SCOPED_TRACE(testing::Message()
                   << "part " << int{part} << ", " << axes[0].kernel
                   << " taps, stride " << axes[0].stride << ", " << channels);
      LibraryCalls calls(GetParam());
      calls.add(describe(calls, c, dtype, part));
      calls.expectSameAsReference(1e-2);
      EXPECT_THAT(calls.getProfileNames(), HasSubstr("depthwise"));
    }
  };
  for (int64_t taps : {3, 5, 7}) {
    for (int64_t stride : {1, 2}) {
      auto drawAxis = [&](int64_t longest) -> Axis {
        int64_t pad = draw(0, taps - 1), endPad = draw(0, taps - 1);
        int64_t input =
            draw(std::max<int64_t>(taps - pad - endPad, 1), longest);
        int64_t output = (pad + input + endPad - taps) / stride + 1;
        return {input, taps, output, stride, 1, pad};
      };
      // The last has slices of unequal sizes.
      for (auto [batch, channels, longest] :
           {std::array{1, 4, 7}, {2, 12, 30}, {3, 140, 8}})
        checkDepthwise({drawAxis(longest), drawAxis(longest)}, batch, channels);
    }
  }
  // Each crew has several tasks.
  checkDepthwise({{2, 3, 2}, {5, 3, 5}}, 150, 1028);
  checkDepthwise({{2, 3, 1, 2}, {5, 3, 3, 2}}, 150, 1028);
}

TEST_P(ConvolutionTest, WinogradTakesOddSizesAndAnyPads) {
  if (GetParam() != Target::Cpu)
    GTEST_SKIP() << "it is the CPU's algorithm";
  auto checkWinograd = [&](Case c) {
    check(c, {DType::F32});
    LibraryCalls calls(GetParam());
    calls.add(describe(calls, c, DType::F32, Input));
    EXPECT_THAT(calls.getProfileNames(), HasSubstr("Winograd"));
  };
  checkWinograd({{{}, {7, 3, 7}}, 5, 35, 41});
  checkWinograd(
      {{{9, 3, 7, 1, 1, 0}, {6, 3, 10, 1, 1, 3}}, 5, 32, 33, 1, true, 3});
  checkWinograd({{{8, 3, 7, 1, 1, 0}, {8, 3, 7, 1, 1, 1}}, 6, 33, 32});
  // Two chunks, of which the second ends beyond the last tile.
  checkWinograd({{{90, 3, 90}, {93, 3, 93}}, 1, 32, 32});
}

TEST_P(ConvolutionTest, ChannelsThatDoNotMatchAreAnError) {
  LibraryCalls calls(GetParam());
  BoundConvolution op = describe(calls, {}, DType::F32, Output);
  op.groups = 2;
  calls.add(op);
  EXPECT_THAT(calls.open()->call(kRunEntry, {}).status().message(),
              HasSubstr("channels do not match"));
}

INSTANTIATE_TEST_SUITE_P(, ConvolutionTest, allDevices(),
                         testing::PrintToStringParamName());
