// Planned functions, compiled and run on the CPU and on the emulated GPU.

#include "headwater/Codegen/Program.h"
#include "headwater/Codegen/Memory.h"
#include "headwater/Registration.h"
#include "headwater/Runtime/Format.h"
#include "headwater/Runtime/Session.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

using namespace headwater;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

template <typename T>
static Tensor makeVector(DType dtype, const std::vector<T> &elements) {
  Tensor tensor(dtype, {std::ssize(elements)});
  std::ranges::copy(elements, tensor.getElements<T>().begin());
  return tensor;
}

static std::vector<float> getFloats(const absl::StatusOr<Tensor> &tensor) {
  std::span<float> elements = tensor.value().getElements<float>();
  return {elements.begin(), elements.end()};
}

namespace {
class Program : public testing::TestWithParam<Target> {
protected:
  static void SetUpTestSuite() {
    setenv("HEADWATER_CACHE_DIR", "", /*overwrite=*/1);
    registerPasses();
  }

  Program() {
    mlir::DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
  }

  void plan(std::string_view text) {
    module = mlir::parseSourceString<mlir::ModuleOp>(text, &context);
    ASSERT_TRUE(module);
    mlir::PassManager passes(&context);
    if (text.find("plan.fusion") == std::string_view::npos)
      ASSERT_TRUE(succeeded(parsePassPipeline("fuse", passes)));
    ASSERT_TRUE(succeeded(parsePassPipeline("schedule,plan-memory", passes)));
    ASSERT_TRUE(succeeded(passes.run(*module)));
  }

  void load(std::string_view text) {
    ASSERT_NO_FATAL_FAILURE(plan(text));
    auto compiled = codegen::compileProgram(*module, kStepEntry,
                                            probeDevice(GetParam()).value());
    ASSERT_TRUE(succeeded(compiled));
    bytes = *compiled;
    auto loadWeight = [this](std::string_view name) {
      return weights.at(std::string(name));
    };
    session = Session::create(bytes, {.loadWeight = loadWeight}).value();
  }

  const format::Variant &getVariant() const {
    return *format::GetProgram(bytes.data())->variants()->Get(0);
  }

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  mlir::OwningOpRef<mlir::ModuleOp> module;
  NamedTensors weights;
  ProgramBytes bytes;
  std::unique_ptr<Session> session;
};
} // namespace

TEST_P(Program, UpdatesWeightsOfAnySizeInOneLaunch) {
  constexpr int kSizes[] = {1, 70000, 64, 8192, 40000};
  std::string arguments, results, body, values, types;
  for (int size : kSizes) {
    std::string type = fmt::format("!graph.array<f32[{}]>", size);
    std::string_view comma = values.empty() ? "" : ", ";
    arguments += fmt::format(
        R"({0}%w{1}: {2} {{graph.name = "w{1}", graph.role = "parameter"}})",
        comma, size, type);
    results +=
        fmt::format(R"({}{} {{graph.updates = "w{}"}})", comma, type, size);
    body += fmt::format("%new{0} = graph.{1} %w{0}, %w{0} : {2}\n", size,
                        size < 100 ? "add" : "mul", type);
    values += fmt::format("{}%new{}", comma, size);
    types += fmt::format("{}{}", comma, type);
    weights[fmt::format("w{}", size)] =
        makeVector(DType::F32, std::vector<float>(size, 3));
  }
  ASSERT_NO_FATAL_FAILURE(
      load(fmt::format("func.func @main({}) -> ({}) {{ {} return {} : {} }}",
                       arguments, results, body, values, types)));
  EXPECT_EQ(session->profile(kStepEntry, {}).value().size(), 1);
  ASSERT_TRUE(session->call(kStepEntry, {}).ok());
  for (int size : kSizes)
    EXPECT_THAT(getFloats(session->readState(fmt::format("w{}", size))),
                Each(size < 100 ? 12 : 81));
}

TEST_P(Program, PassesMoreArgumentsThanCudaTakesThroughATable) {
  constexpr int kInputs = 600;
  std::vector<std::string> parameters;
  for (int i = 0; i < kInputs; ++i)
    parameters.push_back(fmt::format("%a{}: !x", i));
  ASSERT_NO_FATAL_FAILURE(load(fmt::format(
      R"(!x = !graph.array<f32[2]>
         func.func @main(%x: !x, %y: !x) -> !x {{
           %0 = plan.fusion "loop"({}%y) : ({}!x) -> !x {{
           ^bb0({}, %last: !x):
             graph.yield %last : !x
           }}
           return %0 : !x
         }})",
      fmt::join(std::vector<std::string>(kInputs, "%x, "), ""),
      fmt::join(std::vector<std::string>(kInputs, "!x, "), ""),
      fmt::join(parameters, ", "))));
  EXPECT_THAT(getVariant().kernels()->Get(0)->name()->str(),
              HasSubstr("group"));
  NamedTensors inputs = {{"arg0", makeVector<float>(DType::F32, {1, 2})},
                         {"arg1", makeVector<float>(DType::F32, {3, 4})}};
  EXPECT_THAT(
      getFloats(session->call(kStepEntry, inputs).value().at("result0")),
      ElementsAre(3, 4));
}

TEST_P(Program, AFaultNamesItsNodeAndLeavesTheStateAlone) {
  weights["w"] = makeVector<float>(DType::F32, {1, 2});
  ASSERT_NO_FATAL_FAILURE(load(R"(
    !w = !graph.array<f32[2]>
    !i = !graph.array<i64[2]>
    func.func @main(%w: !w {graph.name = "w", graph.role = "parameter"},
                    %i: !i {graph.name = "i"}) -> (!w {graph.updates = "w"}) {
      %0 = graph.gather check %w [-1] at %i [0] : !w, !i -> !w loc("/the/lookup")
      return %0 : !w
    })"));
  auto call = [&](const std::vector<int64_t> &indices) {
    return session->call(kStepEntry, {{"i", makeVector(DType::I64, indices)}})
        .status();
  };
  EXPECT_THAT(call({1, 2}).message(),
              HasSubstr("out of range in node /the/lookup"));
  EXPECT_THAT(getFloats(session->readState("w")), ElementsAre(1, 2));
  EXPECT_TRUE(call({1, 0}).ok());
  EXPECT_THAT(getFloats(session->readState("w")), ElementsAre(2, 1));
}

TEST_P(Program, ReadsCountsAndChecksRequirements) {
  ASSERT_NO_FATAL_FAILURE(load(R"(
    !x = !graph.array<i64[n]>
    !y = !graph.array<f32[?count]>
    func.func @main(%x: !x {graph.name = "x"}) -> (!y {graph.name = "y"}) {
      graph.require <min(n, 1000)> = <n>, "too long"
      %0 = graph.reduce sum %x [0] : !x -> <i64[]>
      graph.read_extent %0 as <?count> : <i64[]>
      %1 = graph.iota : <i64[?count]>
      %2 = graph.cast %1 : <i64[?count]> -> !y
      return %2 : !y
    })"));
  auto call = [&](size_t length) {
    std::vector<int64_t> x(length);
    x.front() = 1;
    x.back() = 2;
    return session->call(kStepEntry, {{"x", makeVector(DType::I64, x)}});
  };
  EXPECT_THAT(getFloats(call(1000).value().at("y")), ElementsAre(0, 1, 2));
  EXPECT_THAT(call(1001).status().message(), HasSubstr("too long"));
}

TEST_P(Program, CompilesEqualKernelsOnceAndLoadsOnlyUsedWeights) {
  ASSERT_NO_FATAL_FAILURE(load(R"(
    !x = !graph.array<f32[1, n, n]>
    !w = !graph.array<f32[2]>
    func.func @main(%x: !x, %w: !w {graph.role = "parameter"}) -> !x {
      %0 = plan.matmul %x, %x : (!x, !x) -> !x
      %1 = graph.exp %0 : !x loc("first")
      %2 = plan.matmul %1, %1 : (!x, !x) -> !x
      %3 = graph.exp %2 : !x loc("second")
      %4 = plan.matmul %3, %3 : (!x, !x) -> !x
      return %4 : !x
    })"));
  EXPECT_EQ(getVariant().kernels()->size(), 1);
  EXPECT_FALSE(getVariant().states());
}

TEST_P(Program, MeasuresTheTensorsAtThePeak) {
  ASSERT_NO_FATAL_FAILURE(plan(R"(
    !x = !graph.array<f32[1, n, 8]>
    !w = !graph.array<f32[1, 8, 8]>
    func.func @main(%x: !x, %w: !w {graph.role = "parameter"}) -> !x {
      %0 = plan.matmul %x, %w : (!x, !w) -> !x loc("first")
      %1 = plan.matmul %0, %w : (!x, !w) -> !x loc("second")
      %2 = plan.matmul %1, %w addend %x : (!x, !w, !x) -> !x loc("third")
      return %2 : !x
    })"));
  codegen::MemoryReport report =
      codegen::measureMemory(module->lookupSymbol<mlir::func::FuncOp>("main"),
                             [](llvm::StringRef) { return 32; });
  EXPECT_EQ(codegen::measureState(*module), 256);
  EXPECT_EQ(report.lowerBound, 3 * 1024);
  EXPECT_EQ(report.arenaBytes, 3 * 1024);
  std::vector<std::string> names;
  for (const auto &tensor : report.tensors)
    if (tensor.firstStep <= report.peakStep &&
        report.peakStep <= tensor.lastStep)
      names.push_back(tensor.name);
  EXPECT_THAT(names, ElementsAre("first", "second", "arg0"));
}

INSTANTIATE_TEST_SUITE_P(Devices, Program,
                         testing::Values(Target::Cpu, Target::Emulated),
                         [](const auto &info) {
                           return std::string(
                               format::EnumNameTarget(info.param));
                         });
