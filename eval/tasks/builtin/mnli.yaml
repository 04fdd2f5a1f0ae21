description: Whether a premise entails or contradicts a hypothesis (Williams, Nangia and Bowman, 2018).
folders: [mnli, MNLI, multinli_1.0]
hub: [nyu-mll/glue, mnli]
files:
  train: [train.tsv, multinli_1.0_train.jsonl]
  validation_matched: [dev_matched.tsv, multinli_1.0_dev_matched.jsonl]
  validation_mismatched: [dev_mismatched.tsv, multinli_1.0_dev_mismatched.jsonl]
  test_matched: test_matched.tsv
  test_mismatched: test_mismatched.tsv
evaluate: [validation_matched, validation_mismatched]
sizes: {train: 392702, validation_matched: 9815, validation_mismatched: 9832}
columns:
  premise: [premise, sentence1]
  hypothesis: [hypothesis, sentence2]
  label: [gold_label, label]
labels: [entailment, neutral, contradiction]
templates:
  relation: "Premise: {premise}\nHypothesis: {hypothesis}\nRelation:"
  harness:
    prompt: "{premise|raw}\nQuestion: {hypothesis|period} True, False or Neither?\nAnswer:"
    label_text: [True, Neither, False]
  follows:
    prompt: "{premise}\nDoes it follow that \"{hypothesis}\"? Yes, no or maybe?\nAnswer:"
    label_text: [Yes, Maybe, No]
  suppose:
    prompt: "Suppose that \"{premise}\" Then the claim \"{hypothesis}\" is"
    label_text: ["true", possible, "false"]
  instructed:
    instruction: Say whether each statement is correct, unknown or wrong, given the text before it.
    prompt: "Text: {premise}\nStatement: {hypothesis}\nThe statement is"
    label_text: [correct, unknown, wrong]
