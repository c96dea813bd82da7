#include "Rules.h"

#include "headwater/Onnx/Onnx.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::onnx_import;

RuleTable::RuleTable() {
  const struct {
    StringRef name;
    void (*addRules)(RuleTable &);
    /// ONNX Runtime's training ops no longer change, and those of a backward
    /// pass carry whatever attributes their forward node has.
    bool takesAnyAttribute = false;
  } adders[] = {
      {"Elementwise", addElementwiseRules},
      {"Activations", addActivationRules},
      {"Generators", addGeneratorRules},
      {"Shapes", addShapeRules},
      {"Slicing", addSlicingRules},
      {"Indexing", addIndexingRules},
      {"Reductions", addReductionRules},
      {"Products", addProductRules},
      {"Normalization", addNormalizationRules},
      {"Losses", addLossRules},
      {"Windows", addWindowRules},
      {"Resizing", addResizeRules},
      {"Sequences", addSequenceRules},
      {"Sampling", addSamplingRules},
      {"Suppression", addSuppressionRules},
      {"Signals", addSignalRules},
      {"Attention", addAttentionRules},
      {"Recurrent layers", addRecurrentRules},
      {"State-space layers", addStatefulRules},
      {"Control flow", addControlFlowRules},
      {"Quantization", addQuantizationRules},
      {"Packed weights", addPackedWeightRules},
      {"Encodings", addEncodingRules},
      {"Features", addFeatureRules},
      {"Experimental ops", addExperimentalRules},
      {"ONNX Runtime's fused ops", addFusedRules},
      {"Fused attention", addFusedAttentionRules},
      {"Attention with a cache", addGroupQueryRules},
      {"Training graphs", addTrainingRules, true},
      {"Gradients", addGradientRules, true},
      {"Recurrent gradients", addRecurrentGradientRules, true},
      {"Optimizers", addOptimizerRules, true},
  };
  for (const auto &family : adders) {
    families.push_back(family.name);
    family.addRules(*this);
    for (auto &[name, rule] : rules)
      if (rule.family == family.name)
        rule.mayGainAttributes =
            !family.takesAnyAttribute && name.starts_with("com.microsoft.");
  }
}

const RuleTable &RuleTable::get() {
  static const RuleTable table;
  return table;
}

Rule &RuleTable::add(StringRef name, graph::Array (*rule)(Node &)) {
  return rules[name.str()] = {.single = rule, .family = families.back()};
}

Rule &RuleTable::add(StringRef name, Results (*rule)(Node &)) {
  return rules[name.str()] = {.multiple = rule, .family = families.back()};
}

const Rule *RuleTable::find(StringRef domain, StringRef opType) const {
  auto found =
      rules.find(domain.empty() ? opType.str() : (domain + "." + opType).str());
  return found == rules.end() ? nullptr : &found->second;
}

void RuleTable::print(raw_ostream &os) const {
  os << "| Family | Ops | Gradient | Notes |\n| --- | --- | --- | --- |\n";
  for (StringRef family : families) {
    // The ops of which the same is said share a row.
    std::map<std::pair<StringRef, bool>, SmallVector<StringRef>> rows;
    for (const auto &[name, rule] : rules)
      if (rule.family == family)
        rows[{rule.remark, !rule.hasGradient}].push_back(name);
    for (const auto &[key, names] : rows)
      os << formatv("| {0} | {1} | {2} | {3} |\n", std::exchange(family, ""),
                    join(names, ", "), key.second ? "none" : "yes", key.first);
  }
}

void headwater::printOperatorTable(raw_ostream &os) {
  RuleTable::get().print(os);
}
