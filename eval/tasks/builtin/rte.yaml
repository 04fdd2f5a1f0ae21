description: Whether a passage entails a hypothesis, from the RTE challenges (Dagan et al., 2006, and later).
folders: [rte, RTE]
hub: [nyu-mll/glue, rte]
files:
  train: train.tsv
  validation: [dev.tsv, val.jsonl]
sizes: {train: 2490, validation: 277}
columns:
  premise: [premise, sentence1]
  hypothesis: [hypothesis, sentence2]
  label: label
labels: [entailment, not_entailment]
templates:
  harness:
    prompt: "{premise|raw}\nQuestion: {hypothesis|raw} True or False?\nAnswer:"
    label_text: [True, False]
  follows:
    prompt: "{premise}\nDoes it follow that \"{hypothesis}\"? Yes or no?\nAnswer:"
    label_text: [Yes, No]
  statement:
    prompt: "Text: {premise}\nStatement: {hypothesis}\nThe statement is"
    label_text: [correct, wrong]
