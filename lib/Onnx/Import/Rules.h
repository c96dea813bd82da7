// The import table: a rule for each ONNX op, which covers all its opsets.

#ifndef HEADWATER_LIB_ONNX_IMPORT_RULES_H
#define HEADWATER_LIB_ONNX_IMPORT_RULES_H

#include "Node.h"

#include <map>

namespace headwater::onnx_import {

struct Rule {
  Results apply(Node &node) const {
    return single ? Results{single(node)} : multiple(node);
  }

  /// Says that no output has a derivative, for the table in the docs.
  Rule &flat() {
    hasGradient = false;
    return *this;
  }
  /// Says which nodes stay opaque, or what else a user should know.
  Rule &note(llvm::StringRef text) {
    remark = text;
    return *this;
  }
  /// Names the attributes that make no difference where the rule does not read
  /// them.
  Rule &mayIgnore(llvm::ArrayRef<llvm::StringRef> names) {
    ignored.assign(names.begin(), names.end());
    return *this;
  }

  graph::Array (*single)(Node &) = nullptr;
  Results (*multiple)(Node &) = nullptr;
  llvm::StringRef family, remark;
  llvm::SmallVector<llvm::StringRef, 0> ignored;
  /// ONNX Runtime adds attributes to its ops without a new opset. A node of
  /// such an op stays opaque if it has one that the rule neither reads nor
  /// names.
  bool mayGainAttributes = false;
  bool hasGradient = true;
};

class RuleTable {
public:
  static const RuleTable &get();

  /// Outside the default domain, a name is as in "com.microsoft.Gelu".
  Rule &add(llvm::StringRef name, graph::Array (*rule)(Node &));
  Rule &add(llvm::StringRef name, Results (*rule)(Node &));

  const Rule *find(llvm::StringRef domain, llvm::StringRef opType) const;
  void print(llvm::raw_ostream &os) const;

private:
  RuleTable();

  std::map<std::string, Rule> rules;
  /// Rules are added to the last one.
  llvm::SmallVector<llvm::StringRef> families;
};

/// Each file under Ops/ adds one family.
void addElementwiseRules(RuleTable &table);
void addActivationRules(RuleTable &table);
void addGeneratorRules(RuleTable &table);
void addShapeRules(RuleTable &table);
void addSlicingRules(RuleTable &table);
void addIndexingRules(RuleTable &table);
void addReductionRules(RuleTable &table);
void addProductRules(RuleTable &table);
void addNormalizationRules(RuleTable &table);
void addLossRules(RuleTable &table);
void addWindowRules(RuleTable &table);
void addResizeRules(RuleTable &table);
void addSequenceRules(RuleTable &table);
void addSamplingRules(RuleTable &table);
void addSuppressionRules(RuleTable &table);
void addSignalRules(RuleTable &table);
void addAttentionRules(RuleTable &table);
void addRecurrentRules(RuleTable &table);
void addStatefulRules(RuleTable &table);
void addControlFlowRules(RuleTable &table);
void addPackedWeightRules(RuleTable &table);
void addQuantizationRules(RuleTable &table);
void addEncodingRules(RuleTable &table);
void addFeatureRules(RuleTable &table);
void addExperimentalRules(RuleTable &table);
void addFusedRules(RuleTable &table);
void addFusedAttentionRules(RuleTable &table);
void addGroupQueryRules(RuleTable &table);
void addTrainingRules(RuleTable &table);
void addGradientRules(RuleTable &table);
void addRecurrentGradientRules(RuleTable &table);
void addOptimizerRules(RuleTable &table);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_RULES_H
