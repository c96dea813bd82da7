// The lit tests show that the rewrites of Recognize and Precision fire. These
// show, on the same functions, that they keep the results.

#include "headwater/Interpreter/Elements.h"
#include "headwater/Interpreter/Interpreter.h"
#include "headwater/Registration.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassRegistry.h"

#include <gmock/gmock.h>

#include <random>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

namespace {

/// How the booleans along the last axis are drawn.
enum class Flags : uint8_t { Dense, RightPadded, LeftPadded, Random };

/// The elements of each result, or an error. A guard that fails gives none.
using Outcome = absl::StatusOr<std::vector<std::vector<double>>>;

struct Inputs {
  /// The value of every symbol but `d`, which is 5.
  int64_t size = 5;
  Flags flags = Flags::Random;
  /// Every integer, instead of random ones from -2 to 2.
  std::optional<int64_t> integer = std::nullopt;

  int64_t operator()(StringRef symbol) const {
    return symbol == "d" ? 5 : size;
  }
};

} // namespace

static Tensor draw(ArrayType type, Inputs inputs, std::mt19937 &random) {
  std::vector<int64_t> shape;
  for (Extent extent : type.getShape())
    shape.push_back(extent.evaluate(inputs));
  std::vector<double> elements(Tensor(DType::Bool, shape).getNumElements());
  for (int64_t index : llvm::seq(std::ssize(elements))) {
    double uniform = std::uniform_real_distribution<>(-1, 1)(random);
    int64_t position = index % shape.back(), row = index / shape.back();
    int64_t padding = inputs.flags == Flags::Dense ? 0 : row % shape.back();
    if (type.isFloat())
      elements[index] = uniform;
    else if (!type.isBool())
      elements[index] = static_cast<double>(
          inputs.integer.value_or(std::lround(uniform * 2)));
    else if (inputs.flags == Flags::Random)
      elements[index] = uniform > 0;
    else if (inputs.flags == Flags::LeftPadded)
      elements[index] = position >= padding;
    else
      elements[index] = position < shape.back() - padding;
  }
  return makeTensor(getDType(type.getElementType()), shape, elements);
}

static Outcome run(func::FuncOp function, Inputs inputs) {
  std::mt19937 random(1); // NOLINT(cert-msc51-cpp): both sides need the same.
  Interpreter interpreter(Dropout::On);
  for (StringRef symbol : {"b", "s", "n", "d"})
    interpreter.bindSymbol(symbol, inputs(symbol));
  for (Value argument : function.getArguments())
    if (auto status =
            interpreter.bind(argument, draw(typeOf(argument), inputs, random));
        !status.ok())
      return status;
  std::vector<std::vector<double>> results;
  for (AssumeOp guard : function.getOps<AssumeOp>())
    if (readDoubles(*interpreter.evaluate(guard.getCondition()))[0] == 0)
      return results;
  for (Value result : Model(function).getReturn()->getOperands()) {
    absl::StatusOr<Tensor> tensor = interpreter.evaluate(result);
    if (!tensor.ok())
      return tensor.status();
    results.push_back(readDoubles(*tensor));
  }
  return results;
}

namespace {

class Meaning : public testing::Test {
protected:
  Meaning() : context(MLIRContext::Threading::DISABLED) {
    [[maybe_unused]] static bool once = (registerPasses(), true);
    DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
  }

  OwningOpRef<ModuleOp> load(const std::string &file, StringRef pipeline) {
    auto module = parseSourceFile<ModuleOp>(LIT_FOLDER "/" + file, &context);
    PassManager passes(&context);
    if (!module || failed(parsePassPipeline(pipeline, passes)) ||
        failed(passes.run(*module)))
      llvm::report_fatal_error("cannot transform " + Twine(file));
    return module;
  }

  /// Expects the same results of both, and lists where a guard failed instead.
  static std::vector<std::string> compare(ModuleOp before, ModuleOp after,
                                          double tolerance,
                                          Inputs inputs = {}) {
    std::vector<std::string> guarded;
    for (auto function : before.getOps<func::FuncOp>()) {
      SCOPED_TRACE(function.getName().str());
      Outcome expected = run(function, inputs);
      Outcome actual =
          run(after.lookupSymbol<func::FuncOp>(function.getName()), inputs);
      EXPECT_EQ(actual.ok(), expected.ok()) << actual.status();
      if (!actual.ok() || !expected.ok())
        continue;
      if (actual->empty())
        guarded.push_back(function.getName().str());
      for (auto [left, right] : llvm::zip(*actual, *expected))
        EXPECT_THAT(
            left, testing::Pointwise(testing::NanSensitiveDoubleNear(tolerance),
                                     right));
    }
    return guarded;
  }

  void expectSame(const std::string &file, StringRef pipeline, double tolerance,
                  Inputs inputs = {}) {
    EXPECT_THAT(
        compare(*load(file, ""), *load(file, pipeline), tolerance, inputs),
        testing::IsEmpty());
  }

  MLIRContext context;
};

} // namespace

TEST_F(Meaning, Norms) {
  // One function is in float16.
  expectSame("Recognize/norms.mlir", "simplify,recognize-norms", 2e-3);
}

TEST_F(Meaning, Gelu) {
  expectSame("Recognize/gelu.mlir", "simplify,recognize-gelu", 1e-6);
}

TEST_F(Meaning, CrossEntropyKeepsNegativeIndicesAndFaults) {
  for (Inputs inputs : {Inputs(), {.integer = 5}, {.integer = -6}})
    expectSame("Recognize/cross-entropy.mlir",
               "simplify,recognize-cross-entropy", 1e-6, inputs);
}

TEST_F(Meaning, AttentionIsExactForEmptyRowsToo) {
  for (Flags flags : {Flags::Random, Flags::LeftPadded})
    expectSame("Recognize/attention.mlir", "simplify,recognize-attention", 1e-5,
               {.size = 3, .flags = flags});
}

TEST_F(Meaning, GuardsHoldForRightPadding) {
  for (Flags flags : {Flags::Dense, Flags::RightPadded})
    expectSame("Recognize/masks.mlir", "simplify,specialize-masks", 1e-5,
               {.flags = flags});
}

TEST_F(Meaning, GuardsFailForOtherMasks) {
  auto general = load("Recognize/masks.mlir", "");
  auto special = load("Recognize/masks.mlir", "simplify,specialize-masks");
  for (Flags flags : {Flags::LeftPadded, Flags::Random})
    EXPECT_THAT(
        compare(*general, *special, 1e-5, {.size = 9, .flags = flags}),
        testing::ElementsAre("layers_share_the_guard_of_an_added_padding_mask",
                             "alibi_of_counted_tokens_with_sliced_queries",
                             "a_learned_bias_stays_without_its_batch_axis",
                             "a_length_that_the_exporter_fixed_on_one_side"));
}

TEST_F(Meaning, AsABiasAnyMaskServesIfEachRowSeesAKeyOrGivesZeros) {
  for (Flags flags : {Flags::RightPadded, Flags::LeftPadded, Flags::Random})
    expectSame("Recognize/masks-as-bias.mlir",
               "simplify,specialize-masks{as-bias}", 1e-5,
               {.size = 9, .flags = flags});
}

TEST_F(Meaning, MixedPrecisionOnlyRounds) {
  expectSame("Precision/mix.mlir", "mix-precision{type=f16}", 4e-3);
}

TEST_F(Meaning, PaddingKeepsResultsAndFaults) {
  for (int64_t label : {100, 101, 127, -100, -1})
    expectSame("Precision/pad.mlir", "pad-products", 1e-6, {.integer = label});
}

TEST_F(Meaning, MergedProductsAreTheSame) {
  compare(*load("Precision/merge.mlir", "mix-precision"),
          *load("Precision/merge.mlir", "mix-precision,merge-products"), 0);
}

TEST_F(Meaning, PackedSequencesAttendEachToItself) {
  auto module = load("Recognize/Inputs/packed.mlir", "");
  Outcome packed = run(module->lookupSymbol<func::FuncOp>("main"), {});
  Outcome apart = run(module->lookupSymbol<func::FuncOp>("apart"), {});
  ASSERT_TRUE(packed.ok() && apart.ok());
  EXPECT_THAT(packed->front(),
              testing::Pointwise(testing::DoubleNear(1e-12), apart->front()));
}

TEST_F(Meaning, AttentionGradIsTheGradientOfTheDecomposition) {
  const std::string file = "Recognize/Inputs/packed.mlir";
  compare(*load(file, "decompose,build-gradients"),
          *load(file, "build-gradients"), 1e-12);
}
