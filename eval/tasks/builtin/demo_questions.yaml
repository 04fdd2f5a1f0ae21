description: Invented passages and questions. Model-written and model-labelled; a demonstration, not a benchmark.
kind: question
files:
  train: demo/questions_train.csv
  validation: demo/questions_validation.csv
columns: {context: context, question: question, answers: answer}
templates:
  passage: "Passage: {context}\nQuestion: {question}\nAnswer:"
  short:
    prompt: "{context}\nQ: {question}\nA:"
    abstention: unknown
