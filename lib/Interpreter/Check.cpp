// Compares what a model computes before and after each pass.

#include "headwater/Interpreter/Check.h"

#include "headwater/Interpreter/Elements.h"
#include "headwater/Interpreter/Interpreter.h"
#include "headwater/Runtime/Entries.h"

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

//===----------------------------------------------------------------------===//
// Comparing
//===----------------------------------------------------------------------===//

double headwater::getTolerance(Operation *root) {
  double tolerance = 1e-9;
  root->walk([&](Operation *op) {
    for (Type type : op->getResultTypes()) {
      auto array = dyn_cast<ArrayType>(type);
      if (!array || !array.isFloat())
        continue;
      Type element = array.getElementType();
      tolerance = std::max(tolerance, element.isBF16()  ? 5e-2
                                      : element.isF16() ? 1e-2
                                      : element.isF32() ? 2e-4
                                                        : 0);
    }
  });
  return tolerance;
}

static double getFiniteNorm(const Tensor &tensor) {
  double norm = 0;
  if (isFloat(tensor.getDType()))
    for (double element : readDoubles(tensor))
      if (std::isfinite(element))
        norm = std::hypot(norm, element);
  return norm;
}

/// How `actual` differs, or nothing.
static std::string compare(const Tensor &expected, const Tensor &actual,
                           double allowance) {
  if (expected.getShape() != actual.getShape() ||
      expected.getDType() != actual.getDType())
    return "is " + actual.describe() + ", not " + expected.describe();
  std::vector<double> want = readDoubles(expected), got = readDoubles(actual);
  bool isExact = !isFloat(expected.getDType());
  double error = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (want[i] == got[i] || (std::isnan(want[i]) && std::isnan(got[i])))
      continue;
    if (isExact || !std::isfinite(want[i]) || !std::isfinite(got[i]))
      return fmt::format("has {:g} at element {}, not {:g}", got[i], i,
                         want[i]);
    error = std::hypot(error, got[i] - want[i]);
  }
  if (error <= allowance)
    return "";
  return fmt::format("is off by {:.2e}, against a norm of {:.2e}", error,
                     getFiniteNorm(expected));
}

absl::Status headwater::compareResults(const NamedTensors &expected,
                                       const NamedTensors &actual,
                                       double tolerance) {
  // A result that is zero but for rounding has no scale of its own, so it gets
  // a share of the largest one's.
  double floor = 1e-3;
  for (const auto &[name, tensor] : expected)
    floor = std::max(floor, 1e-2 * getFiniteNorm(tensor));
  for (const auto &[name, tensor] : expected) {
    auto found = actual.find(name);
    // A program returns its loss in float32, whatever the model's type.
    if (found == actual.end() ||
        (name == kLossOutput && tensor.getDType() != DType::F32 &&
         found->second.getDType() == DType::F32))
      continue;
    std::string difference = compare(
        tensor, found->second, tolerance * (getFiniteNorm(tensor) + floor));
    if (!difference.empty())
      return absl::InternalError("'" + name + "' " + difference);
  }
  return absl::OkStatus();
}

//===----------------------------------------------------------------------===//
// The instrumentation
//===----------------------------------------------------------------------===//

namespace {
/// One set of inputs, and what the model last made of it.
struct Trial {
  InputStyle style;
  NamedTensors inputs;
  absl::StatusOr<NamedTensors> results;
};
} // namespace

class PassChecker::Instrumentation : public PassInstrumentation {
public:
  explicit Instrumentation(PassChecker &checker) : checker(checker) {}

  void runBeforePass(Pass *pass, Operation *op) override;
  void runAfterPass(Pass *pass, Operation *op) override;

private:
  /// The model, if this pass is to be checked.
  std::optional<Model> getModel(Pass *pass, Operation *op) const;
  void start(Model model);

  PassChecker &checker;
  std::vector<Trial> trials;
  /// Of the function that gave the trials' results.
  std::optional<OperationFingerPrint> fingerprint;
  double tolerance = 0;
  bool hasWarned = false;
};

static absl::StatusOr<NamedTensors> interpret(Model model, Trial &trial) {
  ABSL_RETURN_IF_ERROR(makeUpInputs(model, trial.style, trial.inputs));
  NamedTensors inputs = trial.inputs;
  auto module = model.getFunction()->getParentOfType<ModuleOp>();
  if (auto function = module.lookupSymbol<func::FuncOp>("refresh")) {
    Model refresh(function);
    ABSL_ASSIGN_OR_RETURN(NamedTensors copies,
                          Interpreter().run(refresh, inputs));
    for (const Model::Result &result : refresh.getResults())
      inputs[result.updates] = copies[result.name];
  }
  return Interpreter(Dropout::KeepAll).run(model, inputs);
}

std::optional<Model>
PassChecker::Instrumentation::getModel(Pass *pass, Operation *op) const {
  // A pass without a flag only runs others.
  if (checker.isDifferent || pass->getArgument().empty())
    return std::nullopt;
  auto module = dyn_cast<ModuleOp>(op);
  Model model = Model::get(module ? module : op->getParentOfType<ModuleOp>());
  if (!model.getFunction() || !model.getFunction().getBody().hasOneBlock() ||
      !llvm::all_of(model.getBody().without_terminator(), [](Operation &inner) {
        return isa_and_present<GraphDialect>(inner.getDialect());
      }))
    return std::nullopt;
  return model;
}

/// Finds inputs that the model accepts: the user's, or else two made-up sets.
void PassChecker::Instrumentation::start(Model model) {
  trials.clear();
  for (bool isDense : {false, true}) {
    if (isDense && !checker.inputs.empty())
      break;
    Trial &trial = trials.emplace_back();
    for (int sizing = 0; sizing < InputStyle::kSizings && !trial.results.ok() &&
                         !absl::IsUnimplemented(trial.results.status());
         ++sizing) {
      trial.style = {sizing, isDense};
      trial.inputs = checker.inputs;
      trial.results = interpret(model, trial);
    }
  }
}

void PassChecker::Instrumentation::runBeforePass(Pass *pass, Operation *op) {
  std::optional<Model> model = getModel(pass, op);
  if (!model) {
    trials.clear();
    fingerprint.reset();
    return;
  }
  OperationFingerPrint now(model->getFunction());
  if (fingerprint == now)
    return;
  fingerprint = now;
  tolerance = getTolerance(model->getFunction());
  start(*model);
}

void PassChecker::Instrumentation::runAfterPass(Pass *pass, Operation *op) {
  std::optional<Model> model = getModel(pass, op);
  if (!model || trials.empty())
    return;
  OperationFingerPrint now(model->getFunction());
  if (fingerprint == now)
    return;
  fingerprint = now;
  double before = std::exchange(tolerance, getTolerance(model->getFunction()));

  Location nowhere = UnknownLoc::get(op->getContext());
  absl::Status obstacle;
  bool hasCompared = false;
  for (Trial &trial : trials) {
    size_t known = trial.inputs.size();
    absl::StatusOr<NamedTensors> expected =
        std::exchange(trial.results, interpret(*model, trial));
    // Where a guard fails, another variant would run.
    if (!expected.ok() || absl::IsFailedPrecondition(trial.results.status())) {
      obstacle = expected.ok() ? trial.results.status() : expected.status();
      continue;
    }
    hasCompared = true;
    // A pass that adds an input may mean something new by an old name.
    if (trial.inputs.size() > known)
      continue;
    absl::Status status = trial.results.status();
    if (status.ok())
      status = compareResults(*expected, *trial.results,
                              std::max(before, tolerance));
    if (status.ok())
      continue;
    checker.isDifferent = true;
    emitError(nowhere) << "--check: the pass '" << pass->getArgument()
                       << "' changes the results: "
                       << std::string(status.message());
    return;
  }
  if (hasCompared)
    return;
  fingerprint.reset();
  if (!std::exchange(hasWarned, true))
    emitWarning(nowhere) << "--check: cannot compare the results around '"
                         << pass->getArgument()
                         << "': " << std::string(obstacle.message());
}

void PassChecker::attachTo(PassManager &passes) {
  passes.addInstrumentation(std::make_unique<Instrumentation>(*this));
}
