description: Questions on Wikipedia passages, some without an answer (Rajpurkar, Jia and Liang, 2018).
kind: question
folders: [squad_v2, squad]
hub: rajpurkar/squad_v2
files:
  train: train-v2.0.json
  validation: dev-v2.0.json
sizes: {train: 130319, validation: 11873}
columns: {id: id, title: title, context: context, question: question, answers: answers}
templates:
  passage: "Passage: {context}\nQuestion: {question}\nAnswer:"
  harness: "Title: {title|raw}\n\nBackground: {context|raw}\n\nQuestion: {question|raw}\n\nAnswer:"
  short:
    prompt: "{context}\nQ: {question}\nA:"
    abstention: unknown
  according:
    prompt: "Article: {context}\nAccording to the article: {question}\nShort answer:"
    abstention: not stated
  instructed:
    instruction: Answer each question with words from the text, or with "unanswerable" if the text does not say.
    prompt: "Text: {context}\nQuestion: {question}\nAnswer:"
