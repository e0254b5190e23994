# How many of the Kaggle MBTI corpus's 8,675 users have each type.
type_mix: {INFP: 1832, INFJ: 1470, INTP: 1304, INTJ: 1091, ENTP: 685, ENFP: 675, ISTP: 337, ISFP: 271,
           ENTJ: 231, ISTJ: 205, ENFJ: 190, ISFJ: 166, ESTP: 89, ESFP: 48, ESFJ: 42, ESTJ: 39}
