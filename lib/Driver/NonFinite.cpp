#include "headwater/Driver/NonFinite.h"

#include "headwater/Dialect/Graph/Builder.h"

#include "mlir/Pass/PassManager.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static constexpr std::string_view kProbesOutput = "probes";

namespace {
/// The worst that a value holds. Masks use negative infinity on purpose, so it
/// is the least suspicious.
enum Health : uint8_t { Finite, NegativeInfinity, Infinity, NaN };

/// A model with its gradients, and the health of each of its values.
class Probes {
public:
  explicit Probes(Model model);

  /// A copy of the model whose one output has an element for each value.
  OwningOpRef<ModuleOp> instrument() const;
  void setFindings(Tensor output) { findings = std::move(output); }

  /// Follows the first result that is not finite to its source.
  std::optional<std::string> explain() const;

private:
  Health getHealth(Value value) const;
  std::string describe(Value value) const;

  Model model;
  llvm::MapVector<Value, size_t> indices;
  /// The ops that the loss depends on.
  DenseSet<Operation *> forward;
  Tensor findings;
};
} // namespace

static bool onlyMoves(Operation *op) {
  return isa_and_present<BroadcastOp, ReshapeOp, TransposeOp>(op);
}

/// The loss, and then the gradients.
static SmallVector<Value> getOutputs(Model model) {
  SmallVector<Value> outputs;
  for (const Model::Result &result : model.getResults())
    if (result.updates.empty())
      outputs.push_back(result.value);
  return outputs;
}

Probes::Probes(Model model) : model(model) {
  auto add = [&](Value value) {
    if (typeOf(value).isFloat() && !value.use_empty())
      indices.try_emplace(value, indices.size());
  };
  llvm::for_each(model.getArguments(), add);
  // A library leaves parts of an attention's second result unwritten.
  for (Operation &op : model.getBody())
    if (!onlyMoves(&op))
      llvm::for_each(op.getResults().drop_back(isa<AttentionOp>(op) ? 1 : 0),
                     add);

  forward.insert(getOutputs(model).front().getDefiningOp());
  for (Operation &op : llvm::reverse(model.getBody()))
    if (forward.contains(&op))
      for (Value operand : op.getOperands())
        forward.insert(operand.getDefiningOp());
}

OwningOpRef<ModuleOp> Probes::instrument() const {
  IRMapping mapping;
  OwningOpRef<ModuleOp> module =
      cast<ModuleOp>(model.getFunction()->getParentOp()->clone(mapping));
  Model copy = Model::get(*module);
  GraphBuilder b(copy.getReturn());
  SmallVector<Value> probes;
  for (Value value : llvm::make_first_range(indices)) {
    Array x = b(mapping.lookup(value));
    b.setInsertionPointAfterValue(x);
    Array health = b.splat(Finite, typeOf(x).withElementType(b.getF32Type()));
    health = where(equal(x, -INFINITY), NegativeInfinity, health);
    health = where(equal(x, INFINITY), Infinity, health);
    health = where(isNaN(x), NaN, health);
    probes.push_back(
        b.reshape(b.reduce(Reduction::Max, health, getAxes(rankOf(x))), {1}));
  }
  b.setInsertionPoint(copy.getReturn());
  copy.setResults({{std::string(kProbesOutput), b.concat(probes, 0)}});
  return module;
}

Health Probes::getHealth(Value value) const {
  while (onlyMoves(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  const auto *found = indices.find(value);
  if (found == indices.end())
    return Finite;
  // The largest of no elements is negative.
  return Health(std::max(findings.getElements<float>()[found->second], 0.0F));
}

std::string Probes::describe(Value value) const {
  if (auto argument = dyn_cast<BlockArgument>(value))
    return fmt::format("the {} '{}'",
                       getRole(argument) == Role::Input ? "input" : "weight",
                       graph::getName(argument));
  Operation *op = value.getDefiningOp();
  SmallVector<StringRef> names = getNodeNames(op->getLoc());
  std::string kind = op->getName().stripDialect().str();
  std::string node = names.empty()
                         ? fmt::format("an unnamed {}", kind)
                         : fmt::format("node '{}'", names.back().str());
  return forward.contains(op) ? node : "the gradient of " + node;
}

std::optional<std::string> Probes::explain() const {
  SmallVector<Value> outputs = getOutputs(model);
  const auto *bad = llvm::find_if(
      outputs, [&](Value output) { return getHealth(output) != Finite; });
  if (bad == outputs.end())
    return std::nullopt;

  Value source = *bad, firstNaN;
  while (true) {
    if (getHealth(source) == NaN)
      firstNaN = source;
    Operation *op = source.getDefiningOp();
    if (!op || op->getNumOperands() == 0)
      break;
    Value worst =
        *llvm::max_element(op->getOperands(), [&](Value lhs, Value rhs) {
          return getHealth(lhs) < getHealth(rhs);
        });
    // Equal constants are merged, so their names say little.
    if (getHealth(worst) == Finite || getSplat(worst))
      break;
    source = worst;
  }

  static constexpr std::string_view names[] = {"", "-inf", "inf", "NaN"};
  std::string text = fmt::format("it begins with {} in {}",
                                 names[getHealth(source)], describe(source));
  if (firstNaN && describe(firstNaN) != describe(source))
    text += ", and becomes NaN in " + describe(firstNaN);
  return text;
}

static absl::Status runPipeline(ModuleOp module, const PipelineOptions &options,
                                void (*build)(OpPassManager &,
                                              const PipelineOptions &)) {
  auto manager = PassManager::on<ModuleOp>(module.getContext());
  build(manager, options);
  return failed(manager.run(module))
             ? absl::InternalError("the tests of the values do not compile")
             : absl::OkStatus();
}

static absl::StatusOr<std::string>
probe(Compiler &compiler, const FailedStep &step, Assumptions assumptions) {
  PipelineOptions options = compiler.getOptions().pipeline;
  options.assumptions = assumptions;
  options.accumulate = options.remarks = false;
  options.memoryBudget = 0;
  Compiler::Module module = compiler.getModule().clone();
  ABSL_RETURN_IF_ERROR(runPipeline(*module, options, buildGradientPipeline));
  Probes probes(Model::get(*module));
  Compiler::Module probed = probes.instrument();
  ABSL_RETURN_IF_ERROR(runPipeline(*probed, options, buildLoweringPipeline));
  ABSL_ASSIGN_OR_RETURN(ProgramBytes program,
                        compiler.compile(Job::Inference, *probed, false));

  SessionOptions first = compiler.getSessionOptions(Job::Inference, *probed);
  auto loadWeight = [&](std::string_view name) {
    auto trained = step.weights.find(name);
    return trained == step.weights.end() ? first.loadWeight(name)
                                         : trained->second;
  };
  ABSL_ASSIGN_OR_RETURN(
      auto session,
      Session::create(std::move(program),
                      {.seed = options.seed, .loadWeight = loadWeight}));
  for (const auto &[inputs, call] : step.batches) {
    session->setCallCount(call);
    ABSL_ASSIGN_OR_RETURN(NamedTensors outputs,
                          session->call(kRunEntry, inputs));
    probes.setFindings(outputs.find(kProbesOutput)->second);
    if (std::optional<std::string> text = probes.explain())
      return *text;
  }
  return "every node's values and gradients are finite, so it is their sum "
         "that overflows";
}

absl::StatusOr<std::string> headwater::findNonFinite(Compiler &compiler,
                                                     const FailedStep &step) {
  absl::StatusOr<std::string> finding;
  for (Assumptions assumptions : {Assumptions::Usual, Assumptions::LeftPadding,
                                  Assumptions::AnyMask, Assumptions::None}) {
    finding = probe(compiler, step, assumptions);
    if (!absl::IsFailedPrecondition(finding.status()))
      break;
  }
  return finding;
}
