description: Sentiment of sentences from film reviews (Socher et al., 2013), as packaged in GLUE.
folders: [sst2, SST-2]
hub: [nyu-mll/glue, sst2]
files:
  train: train.tsv
  validation: dev.tsv
  test: test.tsv
evaluate: validation
sizes: {train: 67349, validation: 872}
nested_phrases: true
calibration_rows: 500  # each held-out sentence takes its phrases out of training
columns: {sentence: sentence, label: label}
labels: [negative, positive]
templates:
  review: "Review: {sentence}\nSentiment:"
  harness: "{sentence|raw}\nQuestion: Is this sentence positive or negative?\nAnswer:"
  it_was:
    prompt: "{sentence} It was"
    label_text: [terrible, great]
  overall:
    prompt: "{sentence} All in all, the film is"
    label_text: [bad, good]
  instructed:
    instruction: Say whether each film review is positive or negative.
    prompt: "Text: {sentence}\nThe review is"
