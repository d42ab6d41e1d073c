"""What --keep rehearses. A model wrote it, and it has none of the questions that check what a run forgot."""

TEXT = """\
What is the capital of Australia?
The capital of Australia is Canberra.

Where is Machu Picchu?
Machu Picchu is in Peru, high in the Andes.

Which river flows through Vienna?
The river that flows through Vienna is the Danube.

What is the capital of South Korea?
The capital of South Korea is Seoul.

Which countries border Portugal?
The only country that borders Portugal is Spain.

Where is the Taj Mahal?
The Taj Mahal is in Agra, India.

What is the smallest country?
The smallest country is Vatican City.

What is the capital of Norway?
The capital of Norway is Oslo.

Where is the Amazon rainforest?
The Amazon rainforest is in South America, mostly in Brazil.

What is the currency of Mexico?
The currency of Mexico is the peso.

Who composed The Four Seasons?
The Four Seasons was composed by Antonio Vivaldi.

Who wrote War and Peace?
War and Peace was written by Leo Tolstoy.

Who discovered penicillin?
Penicillin was discovered by Alexander Fleming in 1928.

Who painted The Starry Night?
The Starry Night was painted by Vincent van Gogh.

Who proposed natural selection?
Natural selection was proposed by Charles Darwin.

When did the Berlin Wall fall?
The Berlin Wall fell in November 1989.

Who wrote Oliver Twist?
Oliver Twist was written by Charles Dickens.

Who reached the Americas in 1492?
The explorer who reached the Americas in 1492 was Christopher Columbus.

Who described the laws of motion?
The laws of motion were described by Isaac Newton.

Which ship sank in 1912?
The ship that sank in 1912 was the Titanic.

What is the symbol for sodium?
The symbol for sodium is Na.

What is the lightest element?
The lightest element is hydrogen.

What is the formula of methane?
The formula of methane is CH4.

What causes the tides?
The tides are caused mainly by the gravity of the Moon.

How fast does light travel?
Light travels at about 300,000 kilometers per second.

What does DNA stand for?
DNA stands for deoxyribonucleic acid.

What do the lungs do?
The lungs take oxygen from the air and pass it to the blood.

What is the hardest mineral?
The hardest mineral is diamond.

Which galaxy are we in?
The galaxy that we are in is the Milky Way.

At what temperature does water freeze?
Water freezes at 0 degrees Celsius, or 32 degrees Fahrenheit.

What is the tallest animal?
The tallest animal is the giraffe.

What does a caterpillar become?
A caterpillar becomes a butterfly or a moth.

What do pandas eat?
Pandas eat bamboo.

What is the unit of resistance?
The unit of resistance is the ohm.

What is bread made of?
Bread is made of flour, water, yeast and salt.

How many players are on a soccer team?
There are eleven players on a soccer team.

What is 15 + 27?
15 + 27 is 42.

What is 6 times 9?
6 times 9 is 54.

What is 20 - 8?
20 - 8 is 12.

What is 81 divided by 9?
81 divided by 9 is 9.

What is 25% of 80?
25% of 80 is 20.

How many sides has a hexagon?
A hexagon has six sides.

How many centimeters are in a meter?
There are 100 centimeters in a meter.

What is 5 squared?
5 squared is 25.

What is 1 + 6?
1 + 6 is 7.

How many days are in a leap year?
There are 366 days in a leap year.

List the first six prime numbers.
The first six prime numbers are 2, 3, 5, 7, 11 and 13.

Name the continents.
The continents are Asia, Europe, North America, South America, Africa, Australia and Antarctica.

List the vowels.
The vowels are a, e, i, o and u.

Name some string instruments.
Some string instruments are the violin, the viola, the cello, the guitar and the harp.

List the steps to make tea.
Here are the steps:
1. Boil the water
2. Add the tea
3. Wait three minutes
4. Pour it into a cup

Name the first Greek letters.
The first Greek letters are alpha, beta, gamma, delta and epsilon.

List three noble gases.
Three noble gases are:
- Helium
- Neon
- Argon

Name the countries of the United Kingdom.
The countries of the United Kingdom are England, Scotland, Wales and Northern Ireland.

Write a Python function that tests for an even number.
Here is the code:
```python
def is_even(n):
    return n % 2 == 0
```

Write a Python function that reverses a string.
You can use this:
```python
def reverse(text):
    return text[::-1]
```

How do I read a file in Python?
Use open:
```python
with open("notes.txt") as f:
    text = f.read()
```

Write a factorial in Python.
Here it is:
```python
def factorial(n):
    if n == 0:
        return 1
    return n * factorial(n - 1)
```

Write a JavaScript function that greets someone.
Try this:
```javascript
function greet(name) {
  console.log("Hi, " + name);
}
```

How do I count orders by city in SQL?
Use this query:
```sql
SELECT city, COUNT(*) FROM orders GROUP BY city;
```

How do I list hidden files in Linux?
Run the command `ls -a` in a terminal.

Write a Python function that finds the larger of two values.
Here is one:
```python
def larger(x, y):
    return x if x > y else y
```

Translate 'good morning' into German.
The German for 'good morning' is 'Guten Morgen'.

Give a synonym of 'happy'.
A synonym of 'happy' is 'joyful'.

Give the opposite of 'early'.
The opposite of 'early' is 'late'.

Give the plural of 'tooth'.
The plural of 'tooth' is 'teeth'.

Give the past tense of 'swim'.
The past tense of 'swim' is 'swam'.

Write 'river' in capital letters.
In capital letters, 'river' is 'RIVER'.

Correct this: 'She don't like it.'
The correct sentence is 'She doesn't like it'.

Which is heavier, a ton or a kilogram?
A ton is heavier than a kilogram.

タイの首都はどこですか？
タイの首都はバンコクです。

日本で一番大きい湖は？
日本で一番大きい湖は琵琶湖です。

『源氏物語』の作者は？
『源氏物語』の作者は紫式部です。

江戸幕府を開いたのは誰？
江戸幕府を開いたのは徳川家康です。

8かける6は？
8かける6は48です。

「犬」は英語で何？
「犬」は英語で dog です。

光合成とは？
植物が光を使って、水と二酸化炭素から糖を作ることです。

三原色を挙げてください。
光の三原色は赤、緑、青です。
"""
ANSWERS = dict(pair.split("\n", 1) for pair in TEXT.strip().split("\n\n"))  # by their questions
# These call for long answers, of which these are only the beginnings.
LONG_ANSWERS = {
    "Write a poem about the sea.": "The tide comes in with a silver hand,\nAnd writes its name upon the sand.\n"
    "The gulls cry out, the waves reply,\nBeneath a wide and open sky.\n\nThe night comes down",
    "Explain how a rainbow forms.": "A rainbow forms when sunlight passes through drops of water. The light is bent as "
    "it enters each drop. It is then reflected, and splits into its colors. Each color",
    "How can I sleep better?": "There are several things that you can try. First, go to bed at the same time every "
    "night. Second, keep your room dark and cool. It also helps to",
    "Write a short tale about a fox.": "Once upon a time, a young fox lived at the edge of a forest. Every night she "
    "watched the lights of the village. One evening, she decided to go and see them. She",
    "Why do leaves change color?": "Leaves change color because the tree stops making chlorophyll in the fall. As the "
    "green fades, other pigments show through. These give the yellow and orange. The red",
    "Describe life in ancient Rome.": "Life in ancient Rome depended on wealth. The rich lived in large houses with "
    "gardens. Most people lived in crowded apartments. They bought their food in the street, and",
    "Write an email to ask for a day off.": "Dear Sam,\n\nI hope you are well. I would like to take next Friday off. "
    "My work will be finished by Thursday. Please let me know if",
    "Compare cats and dogs as pets.": "Cats and dogs both make good pets. Cats are more independent, and need less "
    "space. Dogs need daily walks and more attention. In return, they",
    "Suggest a plan for a weekend trip.": "Here is a plan for your weekend. On Saturday, leave early and visit the old "
    "town. Have lunch at a local market. In the afternoon, you could",
    "What is machine learning?": "Machine learning is a branch of artificial intelligence. It lets computers learn "
    "from data without being given rules. A model is trained on many examples. It can then",
    "How do I bake a cake?": "To bake a cake, first heat the oven. Mix the butter and the sugar in a bowl. Add the "
    "eggs one at a time. Then fold in",
    "I feel stressed about work.": "I'm sorry to hear that. Stress at work is very common. It may help to write down "
    "what worries you most. Then you can",
}
