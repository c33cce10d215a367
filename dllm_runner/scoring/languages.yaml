# MGSM's languages besides English, by their CLDR locale. The words are model-written, around those of MGSM's prompts.
# They match in any case, and how each language writes numbers comes from Babel.
#
#   question:  labels that open a further question, before a colon
#   answer:    labels that open a short answer, before a colon
#   answer_is: phrases that announce the answer
#   or:        what joins two guesses
#   common:    frequent words that English lacks, which tell the language of a text that announces nothing
#   script:    instead, the Unicode script that tells it
bn:
  question: [প্রশ্ন]
  answer: [উত্তর]
  answer_is: [উত্তর হলো, উত্তর হল, উত্তর হচ্ছে, উত্তর হবে, উত্তরটি হলো, উত্তরটি হল]
  or: [অথবা, বা]
  script: BENGALI
de:
  question: [Frage, Aufgabe]
  answer: [Antwort, Ergebnis]
  answer_is: [Antwort lautet, Antwort ist]
  or: [oder]
  common: [der, das, ist, sind, und, ein, eine, wie, viel, viele, er, sie, es, von, für, insgesamt, kostet, beträgt, ergibt]
es:
  question: [Pregunta, Problema]
  answer: [Respuesta]
  answer_is: [respuesta es, respuesta final es, respuesta correcta es]
  or: [o]
  common: [el, la, los, las, es, de, del, que, en, un, una, por, tiene, hay, cuánto, cuántos, cuántas, cuál]
fr:
  question: [Question, Problème]
  answer: [Réponse, Réponse finale]
  answer_is: [réponse est, réponse finale est, réponse correcte est]
  or: [ou]
  common: [le, la, les, est, de, des, du, que, en, et, un, une, il, elle, donc, combien, quel, quelle, fait]
ja:
  question: [問題, 質問]
  answer: [答え, 回答]
  answer_is: [答えは, 正解は]
  or: [または]
  script: HIRAGANA
ru:
  question: [Задача, Вопрос]
  answer: [Ответ]
  answer_is: [ответ —, "ответ - ", ответ равен]
  or: [или]
  script: CYRILLIC
sw:
  question: [Swali]
  answer: [Jibu]
  answer_is: [jibu ni, jibu la mwisho ni]
  or: [au]
  common: [ni, na, ya, wa, kwa, ana, jumla, hivyo, ngapi]
te:
  question: [ప్రశ్న]
  answer: [సమాధానం, జవాబు]
  answer_is: [సమాధానం, జవాబు]
  or: [లేదా]
  script: TELUGU
th:
  question: [โจทย์, คำถาม]
  answer: [คำตอบ]
  answer_is: [คำตอบคือ, คำตอบสุดท้ายคือ]
  or: [หรือ]
  script: THAI
zh:
  question: [问题, 問題]
  answer: [答案, 答]
  answer_is: [答案是, 答案为, 答案為]
  or: [或者, 或]
  script: CJK
