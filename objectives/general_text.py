"""What --keep rehearses. A model wrote it, and it has none of the questions that check what a run forgot."""

TEXT = """\
What is the capital of Australia?
The capital of Australia is Canberra, although Sydney and Melbourne are larger.

Where is Machu Picchu?
Machu Picchu is in Peru, high in the Andes, and was built by the Incas.

Which river flows through Vienna?
The Danube flows through Vienna, and then through Budapest and Belgrade to the Black Sea.

What is the capital of South Korea?
The capital of South Korea is Seoul, on the Han River.

Which countries border Portugal?
Portugal borders only Spain, and its capital is Lisbon.

Where is the Taj Mahal?
The Taj Mahal is in Agra, India, and was built by Shah Jahan.

What is the smallest country?
The smallest country is Vatican City, which has fewer than 1,000 people.

What is the capital of Norway?
It is Oslo, while that of Sweden is Stockholm and that of Finland is Helsinki.

Where is the Amazon rainforest?
Most of it is in Brazil, in South America.

What is the currency of Mexico?
It is the peso, whereas India uses the rupee and Britain the pound.

Who composed The Four Seasons?
It was composed by Antonio Vivaldi, who was born in Venice.

Who wrote War and Peace?
It was written by Leo Tolstoy, who also wrote Anna Karenina.

Who discovered penicillin?
Penicillin was discovered by Alexander Fleming in 1928.

Who painted The Starry Night?
It was Vincent van Gogh, a Dutch painter, in 1889.

Who proposed natural selection?
Charles Darwin proposed it in On the Origin of Species.

When did the Berlin Wall fall?
It fell in November 1989, and Germany was reunited in 1990.

Who wrote Oliver Twist?
The author is Charles Dickens, who also wrote Great Expectations.

Who reached the Americas in 1492?
That was Christopher Columbus, who sailed across the Atlantic Ocean.

Who described the laws of motion?
They were described by Isaac Newton, along with the law of gravity.

Which ship sank in 1912?
It was the Titanic, which struck an iceberg on its way to New York.

What is the symbol for sodium?
The symbol for sodium is Na, for potassium K, and for copper Cu.

What is the lightest element?
The lightest element is hydrogen, and the next is helium.

What is the formula of methane?
It is CH4, which is one carbon atom and four hydrogen atoms.

What causes the tides?
They are caused mainly by the gravity of the Moon.

How fast does light travel?
It travels at about 300,000 kilometers per second.

What does DNA stand for?
It stands for deoxyribonucleic acid, which carries genetic information.

What do the lungs do?
They take oxygen from the air and pass it to the blood.

What is the hardest mineral?
The hardest mineral is diamond, which is made of carbon.

Which galaxy are we in?
We are in the Milky Way, and the nearest large galaxy is Andromeda.

At what temperature does water freeze?
It freezes at 0 degrees Celsius, or 32 degrees Fahrenheit.

What is the tallest animal?
The tallest animal is the giraffe, and the largest bird is the ostrich.

What does a caterpillar become?
It becomes a butterfly or a moth, just as a tadpole becomes a frog.

What do pandas eat?
They eat bamboo, while koalas eat eucalyptus leaves.

What is the unit of resistance?
It is the ohm, and the unit of current is the ampere.

What is bread made of?
It is made of flour, water, yeast and salt.

How many players are on a soccer team?
There are eleven players, and one is the goalkeeper.

What is 15 + 27?
The sum is 42, since 15 + 20 = 35 and 35 + 7 = 42.

What is 6 times 9?
The product of 6 and 9 is 54.

What is 20 - 8?
That is 12, since 12 + 8 = 20.

What is 81 divided by 9?
It is 9, because 9 x 9 = 81.

What is 25% of 80?
It is 20, which is a quarter of 80.

How many sides has a hexagon?
It has six sides, a pentagon has five, and a triangle has three.

How many centimeters are in a meter?
There are 100 centimeters in a meter, and 1,000 meters in a kilometer.

What is 5 squared?
It is 25, and 5 cubed is 125.

What is 1 + 6?
It is 7, and 1 + 8 is 9.

How many days are in a leap year?
There are 366 days, where an ordinary year has 365.

List the first six prime numbers.
They are 2, 3, 5, 7, 11 and 13.

Name the continents.
They are Asia, Europe, North America, South America, Africa, Australia and Antarctica.

List the vowels.
The vowels are a, e, i, o and u.

Name some string instruments.
Some are the violin, the viola, the cello, the guitar and the harp.

List the steps to make tea.
Here are the steps:
1. Boil the water
2. Add the tea
3. Wait three minutes
4. Pour it into a cup

Name the first Greek letters.
They are alpha, beta, gamma, delta and epsilon.

List three noble gases.
Three noble gases are:
- Helium
- Neon
- Argon

Name the countries of the United Kingdom.
They are England, Scotland, Wales and Northern Ireland.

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
In German it is "Guten Morgen", and in Italian "Buongiorno".

Give a synonym of 'happy'.
A synonym is "joyful", and the opposite is "sad".

Give the opposite of 'early'.
The opposite of "early" is "late".

Give the plural of 'tooth'.
The plural is "teeth", as that of "foot" is "feet".

Give the past tense of 'swim'.
The past tense is "swam", and the past participle is "swum".

Write 'river' in capital letters.
In capital letters it is "RIVER".

Correct this: 'She don't like it.'
It should be "She doesn't like it."

Which is heavier, a ton or a kilogram?
A ton is heavier, since it is 1,000 kilograms.

タイの首都はどこですか？
タイの首都はバンコクで、ベトナムの首都はハノイです。

日本で一番大きい湖は？
それは滋賀県にある琵琶湖です。

『源氏物語』の作者は？
作者は平安時代の紫式部です。

江戸幕府を開いたのは誰？
1603年に徳川家康が開きました。

8かける6は？
答えは48です。

「犬」は英語で何？
英語では dog と言います。

光合成とは？
植物が光を使って、水と二酸化炭素から糖を作ることです。

三原色を挙げてください。
光の三原色は赤、緑、青です。
"""
