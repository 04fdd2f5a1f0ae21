description: Invented premises and hypotheses. Model-written and model-labelled; a demonstration, not a benchmark.
files:
  train: demo/inference_train.csv
  validation: demo/inference_validation.csv
columns: {premise: premise, hypothesis: hypothesis, label: label}
labels: [entailment, neutral, contradiction]
templates:
  relation: "Premise: {premise}\nHypothesis: {hypothesis}\nRelation:"
  question:
    prompt: "{premise}\nQuestion: {hypothesis} True, False or Neither?\nAnswer:"
    label_text: [True, Neither, False]
