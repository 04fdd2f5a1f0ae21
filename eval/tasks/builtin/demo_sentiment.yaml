description: Invented film reviews. Model-written and model-labelled; a demonstration, not a benchmark.
files:
  train: demo/sentiment_train.csv
  validation: demo/sentiment_validation.csv
columns: {sentence: sentence, label: label}
labels: [negative, positive]
templates:
  review: "Review: {sentence}\nSentiment:"
  it_was:
    prompt: "{sentence} It was"
    label_text: [terrible, great]
  opinion:
    prompt: "\"{sentence}\"\nThe critic thinks that the film is"
    label_text: [bad, good]
