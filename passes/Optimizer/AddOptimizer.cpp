#include "Gradients.h"

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Dialect/Plan/Plan.h"
#include "headwater/Dialect/Plan/Ranks.h"
#include "headwater/Runtime/Entries.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/StringSwitch.h"

namespace headwater {
#define GEN_PASS_DECL_ADDOPTIMIZERPASS
#define GEN_PASS_DEF_ADDOPTIMIZERPASS
#include "Optimizer/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static constexpr double kBeta1 = 0.9, kBeta2 = 0.999;

namespace {
enum class Method : uint8_t {
  Sgd,
  SgdMomentum,
  SgdNesterov,
  Adam,
  AdamW,
  AdamWHuggingFace
};

/// A number that is known now, unless there is a float32 scalar for it.
struct Setting {
  double constant = 0;
  Array scalar = {};
};

/// What the weights of a group share.
struct Group {
  Setting decay, beta1, beta2, rest1, rest2, epsilon;
  Array lr, stepSize, varianceScale;
};

struct Weight {
  BlockArgument value;
  Value gradient;
  unsigned group = 0;
  /// Adam's running means of the gradient and of its square. SGD's momentum is
  /// in `mean`.
  Value mean = {}, variance = {};
  /// If the gradient is a shard, so are those and `value`, and this is the
  /// weight.
  BlockArgument whole = {};
};

/// Builds the update of a model's state, at the end of its function.
class Update {
public:
  Update(Model model, Method method, const AddOptimizerPassOptions &options)
      : b(model.getReturn()), model(model), method(method), options(options),
        collectives(model.getBody()) {
    b.setLoc(NameLoc::get(b.getStringAttr("optimizer")));
  }

  LogicalResult build(SmallVector<Weight> weights, Value loss);

private:
  bool isRuntimeStep() const { return options.lr < 0; }
  bool isAdam() const { return method >= Method::Adam; }
  SmallVector<StringRef> getMomentSuffixes() const;
  SmallVector<Model::Argument> listNewArguments(ArrayRef<Weight> weights);
  void takeShards(MutableArrayRef<Weight> weights);
  void gatherShards(ArrayRef<Weight> weights);
  Array buildNorm(ArrayRef<Weight> weights);
  void correctBias(Group &group, Array first, Array second) const;
  Group buildOnlyGroup(function_ref<Value()> nextArgument);
  Group readGroup(Value settings);
  void buildUpdate(const Weight &weight, const Group &group);
  void adjustLossScale(BlockArgument state, Array loss);

  /// Makes `value` the next value of `state`, unless the step is skipped.
  void assign(Value state, Array value);

  GraphBuilder b;
  Model model;
  Method method;
  const AddOptimizerPassOptions &options;
  plan::Collectives collectives;
  SmallVector<Model::Result> results;
  /// Scalars.
  Array isHealthy, clip;
};
} // namespace

static unsigned countGroups(ArrayRef<Weight> weights) {
  return llvm::max_element(weights,
                           [](const Weight &lhs, const Weight &rhs) {
                             return lhs.group < rhs.group;
                           })
             ->group +
         1;
}

SmallVector<StringRef> Update::getMomentSuffixes() const {
  if (isAdam())
    return {kMeanSuffix, kVarianceSuffix};
  if (method == Method::Sgd)
    return {};
  return {kMomentumSuffix};
}

SmallVector<Model::Argument>
Update::listNewArguments(ArrayRef<Weight> weights) {
  auto scalar = ArrayType::get({}, b.getF32Type());
  SmallVector<Model::Argument> added;
  if (!options.groups.empty()) {
    for (unsigned group : llvm::seq(countGroups(weights)))
      added.push_back(
          {std::string(kGroupInput) + std::to_string(group),
           scalar.withShape(Extent(llvm::to_underlying(GroupSetting::Count)))});
  } else {
    if (isRuntimeStep())
      added.push_back({std::string(kLearningRateInput), scalar});
    if (isAdam())
      for (std::string_view name : kCorrections)
        added.push_back({std::string(name), scalar, Role::Optimizer});
  }
  for (const Weight &weight : weights) {
    Type type =
        typeOf(weight.gradient).withElementType(getWorkingType(weight.value));
    for (StringRef suffix : getMomentSuffixes())
      added.push_back(
          {getName(weight.value) + suffix.str(), type, Role::Optimizer});
  }
  return added;
}

/// Has the update work on the rank's own part of each weight whose gradient is
/// sharded.
void Update::takeShards(MutableArrayRef<Weight> weights) {
  auto sharded = llvm::make_filter_range(weights, [](const Weight &weight) {
    return plan::isShard(weight.gradient);
  });
  SmallVector<Model::Argument> shards;
  for (const Weight &weight : sharded)
    shards.push_back({"headwater.shard." + getName(weight.value),
                      plan::getShardType(typeOf(weight.value)),
                      Role::Optimizer});
  SmallVector<std::pair<Value, Attribute>> wholes;
  for (auto [weight, shard] : llvm::zip(sharded, model.addArguments(shards))) {
    weight.whole = std::exchange(weight.value, cast<BlockArgument>(shard));
    wholes.emplace_back(shard, b.getStringAttr(getName(weight.whole)));
  }
  plan::setArgumentAttrs(model.getFunction(), plan::kShardOf, wholes);
}

/// Gives every rank the parts that the others have updated.
void Update::gatherShards(ArrayRef<Weight> weights) {
  llvm::StringMap<Value> updated;
  for (const Model::Result &result : results)
    updated[result.updates] = result.value;
  SmallVector<Value> shards, wholes;
  SmallVector<std::string> names;
  for (const Weight &weight : weights) {
    if (!weight.whole)
      continue;
    shards.push_back(updated[getName(weight.value)]);
    wholes.push_back(weight.whole);
    names.push_back(getName(weight.whole));
  }
  ValueRange gathered =
      collectives.add(b, plan::kGather, shards, ValueRange(wholes).getTypes());
  collectives.nameLast(names);
  for (auto [name, next] : llvm::zip_equal(names, gathered))
    results.push_back({name + "_new", next, name});
}

/// A tree of additions is shallow, and loses fewer digits than a chain.
static Array addUp(SmallVector<Array> terms) {
  for (size_t next = 0; next + 1 < terms.size(); next += 2)
    terms.push_back(terms[next] + terms[next + 1]);
  return terms.back();
}

Array Update::buildNorm(ArrayRef<Weight> weights) {
  SmallVector<Array> sums, ofShards;
  for (const Weight &weight : weights) {
    Array gradient = b.cast(weight.gradient, getWorkingType(weight.value));
    (weight.whole ? ofShards : sums)
        .push_back(b.cast(b.sumAll(square(gradient)), b.getF32Type()));
  }
  if (!ofShards.empty())
    sums.push_back(
        b(collectives.add(b, plan::kSum, Value(addUp(ofShards)))[0]));
  return sqrt(addUp(sums));
}

void Update::assign(Value state, Array value) {
  std::string name = getName(cast<BlockArgument>(state));
  Array next = b.where(isHealthy, b.cast(value, elementTypeOf(state)), state);
  results.push_back({name + "_new", next, name});
}

void Update::correctBias(Group &group, Array first, Array second) const {
  group.stepSize = group.lr / first;
  if (method == Method::AdamWHuggingFace)
    group.stepSize = group.stepSize * sqrt(second);
  else
    group.varianceScale = 1 / sqrt(second);
}

Group Update::buildOnlyGroup(function_ref<Value()> nextArgument) {
  Group group = {.decay = {options.weightDecay},
                 .beta1 = {kBeta1},
                 .beta2 = {kBeta2},
                 .rest1 = {1 - kBeta1},
                 .rest2 = {1 - kBeta2},
                 .epsilon = {method == Method::AdamWHuggingFace ? 1e-6 : 1e-8}};
  group.lr = isRuntimeStep() ? b(nextArgument())
                             : b.scalar(options.lr, b.getF32Type());
  if (!isAdam())
    return group;
  // The bias correction 1 - beta^t is a running mean of ones. Kept as such, it
  // needs no power, and loses no digits while t is small.
  Value correction1 = nextArgument(), correction2 = nextArgument();
  Array first = b(correction1) * kBeta1 + (1 - kBeta1);
  Array second = b(correction2) * kBeta2 + (1 - kBeta2);
  assign(correction1, first);
  assign(correction2, second);
  correctBias(group, first, second);
  return group;
}

Group Update::readGroup(Value settings) {
  auto read = [&](GroupSetting which) {
    return b.reshape(b.sliceAxis(settings, 0, llvm::to_underlying(which), 1),
                     {});
  };
  using enum GroupSetting;
  Group group = {.decay = {.scalar = read(WeightDecay)},
                 .beta1 = {.scalar = read(Beta1)},
                 .beta2 = {.scalar = read(Beta2)},
                 .rest1 = {.scalar = read(Rest1)},
                 .rest2 = {.scalar = read(Rest2)},
                 .epsilon = {.scalar = read(Epsilon)},
                 .lr = read(LearningRate)};
  Array first = read(Correction1);
  correctBias(group, first, read(Correction2));
  return group;
}

void Update::buildUpdate(const Weight &weight, const Group &group) {
  Type type = getWorkingType(weight.value);
  auto scalar = [&](Array value) { return b.cast(value, type); };
  auto get = [&](const Setting &setting) {
    return setting.scalar ? scalar(setting.scalar)
                          : b.scalar(setting.constant, type);
  };
  Array w = b.cast(weight.value, type), g = b.cast(weight.gradient, type);
  bool decays = (group.decay.scalar || group.decay.constant != 0) &&
                (options.decayVectors ||
                 rankOf(weight.whole ? weight.whole : weight.value) > 1);
  auto shrink = [&](Array value) {
    return decays ? value * (1 - scalar(group.lr) * get(group.decay)) : value;
  };
  if (clip)
    g = g * scalar(clip);
  if (decays && method <= Method::Adam)
    g = g + w * get(group.decay);
  if (!isAdam()) {
    if (weight.mean) {
      Array momentum = b(weight.mean) * get(group.beta1) + g;
      assign(weight.mean, momentum);
      g = method == Method::SgdNesterov ? g + momentum * get(group.beta1)
                                        : momentum;
    }
    return assign(weight.value, w - g * scalar(group.lr));
  }

  Array mean = b(weight.mean), variance = b(weight.variance);
  Array change = g - mean;
  mean = mean + change * get(group.rest1);
  variance = variance * get(group.beta2);
  Array squared = square(g);
  variance = variance + squared * get(group.rest2);
  Array deviation = sqrt(variance);
  if (group.varianceScale)
    deviation = deviation * scalar(group.varianceScale);
  Array step = mean / (deviation + get(group.epsilon));
  step = step * scalar(group.stepSize);
  assign(weight.value, method == Method::AdamW  ? shrink(w) - step
                       : method == Method::Adam ? w - step
                                                : shrink(w - step));
  assign(weight.mean, mean);
  assign(weight.variance, variance);
}

/// As PyTorch's GradScaler does: an overflow halves the scale, and a long run
/// without one doubles it. A loss that is not finite is no fault of the scale.
void Update::adjustLossScale(BlockArgument state, Array loss) {
  constexpr double growthInterval = 2000;
  std::string scaleName = getName(state), streakName(kLossScaleStreak);
  Array streak = b(
      model.addArguments({{streakName, state.getType(), Role::Optimizer}})[0]);
  Array scale = where(equal(b(state), 0), kFirstLossScale, b(state));
  Array overflows = ~isHealthy;
  overflows = overflows & less(abs(loss), INFINITY);
  Array grows = lessOrEqual(growthInterval - 1, streak);
  Array next = where(grows, scale * 2, scale);
  next = where(overflows, scale * 0.5, next);
  Array longer = streak + 1;
  results.push_back({std::string(kLossScaleOutput), scale});
  results.push_back({scaleName + "_new", next, scaleName});
  results.push_back(
      {streakName + "_new", where(overflows | grows, 0, longer), streakName});
}

LogicalResult Update::build(SmallVector<Weight> weights, Value loss) {
  SmallVector<Model::Argument> added = listNewArguments(weights);
  if (failed(checkNamesAreFree(
          model, llvm::map_to_vector(added, [](auto &a) { return a.name; }))))
    return failure();
  SmallVector<Value> arguments = model.addArguments(added);
  takeShards(weights);
  auto next = [argument = arguments.begin()]() mutable { return *argument++; };

  Array norm = buildNorm(weights);
  Array total = b.cast(b.sumAll(loss), b.getF32Type());
  isHealthy = less(abs(total) + norm, INFINITY);
  if (options.clipNorm > 0)
    clip = min(options.clipNorm / (norm + 1e-6), 1);

  llvm::StringMap<BlockArgument> states = indexArguments(model);
  SmallVector<Model::Result> given = model.getResults();
  if (isRuntimeStep())
    results.push_back({std::string(kLossOutput), total});
  else
    llvm::copy_if(given, std::back_inserter(results),
                  [](auto &result) { return result.updates.empty(); });
  results.push_back({std::string(kGradNormOutput), norm});
  for (const Model::Result &result : given) {
    if (result.updates.empty())
      continue;
    // Sums over micro-batches are cleared even if the step is skipped.
    if (getRole(states[result.updates]) == Role::Optimizer)
      results.push_back(result);
    else
      assign(states[result.updates], b(result.value));
  }
  if (BlockArgument scale = states.lookup(kLossScale))
    adjustLossScale(scale, total);

  SmallVector<Group> groups(countGroups(weights));
  for (Group &group : groups)
    group = options.groups.empty() ? buildOnlyGroup(next) : readGroup(next());
  for (Weight &weight : weights) {
    if (method != Method::Sgd)
      weight.mean = next();
    if (isAdam())
      weight.variance = next();
    buildUpdate(weight, groups[weight.group]);
  }
  gatherShards(weights);
  model.setResults(results);
  return success();
}

namespace {
struct AddOptimizer : headwater::impl::AddOptimizerPassBase<AddOptimizer> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(addOptimizer(getUpdatingModel(getOperation()))))
      signalPassFailure();
  }

  FailureOr<DenseMap<Value, unsigned>> findGroups(Model model) {
    constexpr unsigned maxGroups = 4096;
    std::map<unsigned, SmallVector<std::string>> patterns;
    for (StringRef member : groups) {
      auto [number, pattern] = member.split('=');
      unsigned group = 0;
      if (number.getAsInteger(10, group) || group >= maxGroups)
        return emitError(model.getFunction().getLoc())
               << "'" << member << "' is not NUMBER=NAME, with a number below "
               << maxGroups;
      patterns[group].push_back(pattern.str());
    }
    DenseMap<Value, unsigned> numbers;
    for (const auto &[group, names] : patterns) {
      auto members = findArguments(model, names);
      if (failed(members))
        return failure();
      for (Value member : *members)
        numbers[member] = group;
    }
    return numbers;
  }

  LogicalResult addOptimizer(Model model) {
    Location loc = model.getFunction().getLoc();
    auto method = llvm::StringSwitch<std::optional<Method>>(optimizer)
                      .Case("sgd", Method::Sgd)
                      .Case("sgd-momentum", Method::SgdMomentum)
                      .Case("sgd-nesterov", Method::SgdNesterov)
                      .Case("adam", Method::Adam)
                      .Case("adamw", Method::AdamW)
                      .Case("adamw-hf", Method::AdamWHuggingFace)
                      .Default(std::nullopt);
    if (!method)
      return emitError(loc)
             << "there is no optimizer named '" << optimizer << "'";
    FailureOr<Model::Result> loss = findOutput(model, of);
    auto numbers = findGroups(model);
    if (failed(loss) || failed(numbers))
      return failure();
    SmallVector<Weight> weights;
    for (auto [weight, gradient] : findGradients(model))
      weights.push_back({weight, gradient, numbers->lookup(weight)});
    if (weights.empty())
      return emitError(loc) << "there is nothing to train: '" << loss->name
                            << "' depends on none of the chosen weights";
    AddOptimizerPassOptions options = {optimizer,
                                       lr,
                                       weightDecay,
                                       decayVectors,
                                       clipNorm,
                                       of,
                                       {groups.begin(), groups.end()}};
    return Update(model, *method, options).build(weights, loss->value);
  }
};
} // namespace
